"""What a lesson needs from the machine before it starts: a cache, a working PEFT, no waiting."""

import os
import sys
import threading
from contextlib import suppress
from importlib import metadata

from packaging.version import Version

_PATIENCE = 3  # seconds


def hide_old_torchao() -> None:
    """PEFT refuses to build LoRA beside an old torchao, which Colab has. No lesson needs it."""
    with suppress(metadata.PackageNotFoundError):
        if Version(metadata.version("torchao")) < Version("0.16"):
            sys.modules["torchao"] = None  # type: ignore[assignment]


def go_offline_unless_the_hub_answers() -> None:
    """Otherwise every `from_pretrained` retries for a long time before it takes the cached file."""
    from huggingface_hub import constants, get_session

    answered = threading.Event()

    def ask() -> None:
        with suppress(Exception):  # whichever HTTP library the hub client uses
            get_session().head(constants.ENDPOINT, timeout=_PATIENCE)
            answered.set()

    if not constants.HF_HUB_OFFLINE:
        (thread := threading.Thread(target=ask, daemon=True)).start()
        thread.join(_PATIENCE)  # a name lookup heeds no timeout
        if not answered.is_set():
            os.environ["HF_HUB_OFFLINE"], constants.HF_HUB_OFFLINE = "1", True
