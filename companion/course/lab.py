"""Open the lessons in JupyterLab."""

import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from companion.course.paths import IN_CHECKOUT, NOTEBOOKS, lessons
from companion.errors import CompanionError
from companion.folders import user_path


def copy_lessons(folder: Path, say: Callable[[str], None]) -> None:
    """Copy the lessons that `folder` lacks. A file that is already there is never touched."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for lesson in lessons():
            target = folder / lesson.name
            if not target.exists():
                unfinished = folder / f".{lesson.name}.part"
                unfinished.write_bytes(lesson.read_bytes())
                unfinished.replace(target)
            elif target.read_bytes() != lesson.read_bytes():
                say(f"Kept your {target.name}. For a fresh copy, rename it and run this again.")
    except OSError as error:
        raise CompanionError(f"Cannot copy the lessons to {folder}: {error.strerror}.") from None


def open_lab(folder: Path | None, options: Sequence[str], say: Callable[[str], None]) -> None:
    """Become JupyterLab, so that Ctrl-C and the exit code are its own."""
    folder = user_path(folder or (NOTEBOOKS if IN_CHECKOUT else "finetune-clinic-lessons"))
    copy_lessons(folder, say)
    say(f"The lessons are in {folder}")
    # Containers run as root, where Jupyter refuses to start without this.
    root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    first = f"--LabApp.default_url=/lab/tree/{lessons()[0].name}"
    command = [sys.executable, "-m", "jupyterlab", first, *root, *options]
    os.chdir(folder)
    if sys.platform == "win32":  # where exec would hand the prompt back at once
        sys.exit(subprocess.call(command))
    os.execv(sys.executable, command)
