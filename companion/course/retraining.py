"""Measure `train_new_from_iterator` in a separate process, which is stopped at a limit."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer, LlamaTokenizer

from companion.course.downloads import data_file
from companion.course.memory import PeakMemory
from companion.errors import CompanionError


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # on top of what the process held before training began
    finished: bool  # if not, it met a limit, and the true cost is higher


def llama_tokenizer() -> LlamaTokenizer:
    """Mistral 7B's tokenizer. It has Llama 2's design and class, and needs no access request."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(data_file("mistral-v1.model"), Path(folder, "tokenizer.model"))
        return LlamaTokenizer.from_pretrained(folder)


def measure(
    tokenizer: Any, texts: Sequence[str], vocab_size: int, max_mb: float, max_seconds: float
) -> Cost:
    """What `tokenizer.train_new_from_iterator(texts, vocab_size)` costs, up to the limits."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        tokenizer.save_pretrained(folder)
        Path(folder, "texts.json").write_text(json.dumps(list(texts)), encoding="utf-8")
        command = [sys.executable, "-m", __name__, folder, str(vocab_size)]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=errors, text=True) as child:
            try:
                cost = _watch(child, max_mb, max_seconds)
            finally:
                child.kill()
        if cost is None:
            errors.seek(0)
            raise CompanionError(f"The measured process failed:\n{errors.read()[-2000:]}")
        return cost


def _watch(child: "subprocess.Popen[str]", max_mb: float, max_seconds: float) -> Cost | None:
    assert child.stdin and child.stdout
    if "ready\n" not in child.stdout:
        return None

    def stop_at_limit(megabytes: float) -> None:
        if megabytes - peak.start > max_mb or time.perf_counter() - began > max_seconds:
            child.kill()

    peak = PeakMemory(child.pid, stop_at_limit)
    began = time.perf_counter()
    with peak:
        print(file=child.stdin, flush=True)
        finished = "done\n" in child.stdout
        cost = Cost(time.perf_counter() - began, peak.megabytes - peak.start, finished)
    return cost if finished or cost.megabytes > max_mb or cost.seconds > max_seconds else None


def _retrain(folder: str, vocab_size: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    texts = json.loads(Path(folder, "texts.json").read_text(encoding="utf-8"))
    input("ready\n")
    tokenizer.train_new_from_iterator(texts, int(vocab_size), show_progress=False)
    print("\ndone", flush=True)


if __name__ == "__main__":
    _retrain(*sys.argv[1:])
