"""Run a user's script up to `trainer.train()`, and write preflight's report in place of training.

    python -m companion.checks.script REPORT SCRIPT [ARGUMENT ...]

Nothing heavy is imported before the script runs: its first lines may choose a GPU or a cache.
"""

import importlib.util
import os
import runpy
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from companion.checks.report import Log, Report, describe, raised_at


class _Interceptor:
    """Replaces `Trainer.train` as soon as the script imports it."""

    def __init__(self, out: Path) -> None:
        self.out = out

    def find_spec(self, name: str, *_: Sequence[str] | ModuleType | None) -> ModuleSpec | None:
        if name != "transformers.trainer":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        execute = spec.loader.exec_module

        def execute_and_replace(module: ModuleType) -> None:
            execute(module)
            module.Trainer.train = lambda trainer, *_, **__: self.rehearse(trainer)

        spec.loader.exec_module = execute_and_replace
        return spec

    def rehearse(self, trainer: Any) -> NoReturn:
        from companion.checks.trainer import preflight

        self.finish(preflight(trainer))

    def finish(self, report: Report) -> NoReturn:
        self.out.write_text(report.to_json(), encoding="utf-8")
        sys.stdout.flush()
        sys.stderr.flush()
        # An exception would run the script's `finally`, which may save over a trained model.
        os._exit(0)


def main(out: str, script: str, *arguments: str) -> None:
    interceptor = _Interceptor(Path(out))
    sys.meta_path.insert(0, interceptor)
    sys.argv, sys.path[0] = [script, *arguments], str(Path(script).resolve().parent)
    try:
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        log = Log()
        seen = f"Before it trains, the script fails with {describe(error)}{raised_at(error)}"
        log.add("run-fails", seen, "# Run the script itself to get the whole traceback.")
        log.skip("The run", "the script did not get as far as trainer.train().")
        interceptor.finish(log.report())


if __name__ == "__main__":
    main(*sys.argv[1:])
