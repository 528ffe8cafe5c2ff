"""Share findings between the processes of one run, so that all of them reach the same verdict.

A collective call would hang if only some of them ran preflight. The process group's store lets
each see who has come.
"""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from companion.checks.report import Log, from_json

_GRACE = timedelta(seconds=20)


@contextmanager
def pooling(log: Log) -> Iterator[None]:
    if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        yield
        return
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()
    number = store.add("companion/round", 0)
    call = f"companion/{number}"
    store.set(f"{call}/came/{rank}", "")
    try:
        yield
    finally:
        store.set(f"{call}/report/{rank}", log.report().to_json())
    for peer in (peer for peer in range(dist.get_world_size()) if peer != rank):
        try:
            store.wait([f"{call}/came/{peer}"], _GRACE)
            report = from_json(store.get(f"{call}/report/{peer}"))
        except RuntimeError:
            log.skip(f"Process {peer}", "it did not run preflight at the same time.")
            continue
        for finding in report.findings:
            log.keep(dataclasses.replace(finding, message=f"Process {peer}: {finding.message}"))
        log.unchecked += report.unchecked
    store.compare_set("companion/round", str(number), str(number + 1))  # the first to get here
