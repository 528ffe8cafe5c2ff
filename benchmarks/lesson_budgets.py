"""Run every lesson and fail if one goes over its time or memory budget.

Downloads are done first and not counted. Pretraining the small Falcon is counted.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from companion.course import downloads, runner

MAX_MB = 1900
MAX_SECONDS = {"00": 60}
DEFAULT_SECONDS = 300


def main() -> int:
    downloads.fetch_all(print)
    with tempfile.TemporaryDirectory() as cache:
        for name in downloads.MANIFEST["files"]:
            shutil.copy(downloads.data_file(name), cache)
        os.environ["COMPANION_CACHE"] = cache
        results = runner.run([], Path("build/budgets"), overwrite=True)
    missed = [
        result
        for result in results
        if result.failure
        or result.megabytes > MAX_MB
        or result.seconds > MAX_SECONDS.get(result.notebook.name[:2], DEFAULT_SECONDS)
    ]
    for result in missed:
        print(f"Failed or over budget: {result}")
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
