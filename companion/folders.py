"""Output folders and files that appear whole or not at all."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from companion.errors import CompanionError

_OVERWRITE = "Choose another name, or replace it with --overwrite (overwrite=True in Python)."


@contextmanager
def whole_folder(
    out: str | Path, *, overwrite: bool = False, inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yield a scratch folder that becomes `out` if the block ends without an error.

    A folder with files in it is replaced only with `overwrite`, and never when it holds one of
    `inputs` or the working directory.
    """
    target = Path(out).expanduser().resolve()
    _check_replaceable(target, overwrite, inputs)
    with _scratch_beside(target) as name:
        new, old = Path(name, "new"), Path(name, "old")
        new.mkdir()
        yield new
        _check_replaceable(target, overwrite, inputs)  # the work may have taken hours
        try:
            if target.exists():
                target.rename(old)
            new.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


@contextmanager
def whole_file(
    out: str | Path, *, overwrite: bool = False, inputs: Iterable[Path] = ()
) -> Iterator[Path]:
    """Yield a scratch path that becomes the file `out` if the block ends without an error."""
    target = Path(out).expanduser().resolve()
    if target.is_dir() or target in [path.resolve() for path in inputs]:
        raise CompanionError(f"{target} is a folder or one of the inputs. Name a new file.")
    if target.exists() and not overwrite:
        raise CompanionError(f"{target} exists. {_OVERWRITE}")
    with _scratch_beside(target) as name:
        yield Path(name, "new")
        Path(name, "new").replace(target)


@contextmanager
def _scratch_beside(target: Path) -> Iterator[str]:
    """Beside the target, because a rename is atomic only within one file system."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".companion-", dir=target.parent)
    except OSError as error:
        raise CompanionError(
            f"Cannot write to {target}: {error.strerror}. Choose another place."
        ) from error
    with scratch as name:
        yield name


def _check_replaceable(target: Path, overwrite: bool, inputs: Iterable[Path]) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        raise CompanionError(f"{target} is a file. Name a folder for the output.")
    for path in (Path.cwd(), *inputs):
        if path.resolve().is_relative_to(target):
            raise CompanionError(f"Replacing {target} would delete {path}. Choose another folder.")
    if not overwrite and any(target.iterdir()):
        raise CompanionError(f"{target} already has files in it. {_OVERWRITE}")
