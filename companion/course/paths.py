"""Where the lessons, the bundled data and the download cache are."""

import os
from pathlib import Path

from platformdirs import user_cache_path

_BUNDLED = Path(__file__).parent / "_bundled"

IN_CHECKOUT = not _BUNDLED.is_dir()
_ROOT = Path(__file__).parents[2] if IN_CHECKOUT else _BUNDLED
NOTEBOOKS = _ROOT / "notebooks"
DATA = _ROOT / "data"


def cache_dir() -> Path:
    """Holds the course's data and its small Falcon. Hub models go to Hugging Face's own cache."""
    chosen = os.environ.get("COMPANION_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else user_cache_path("finetune-clinic")


def lessons() -> list[Path]:
    return sorted(NOTEBOOKS.glob("[0-9][0-9]_*.ipynb"))
