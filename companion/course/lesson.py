"""A lesson's housekeeping: set-up, expected failures, saving, progress and memory."""

import math
import re
import time
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import datasets
import huggingface_hub.utils
import pandas
import pyarrow
import transformers
from IPython.display import display

from companion.course.downloads.fetch import MANIFEST, damaged_files, has_model
from companion.course.downloads.offline import go_offline_unless_the_hub_answers
from companion.course.machine import devices
from companion.course.machine.devices import dtype as dtype
from companion.course.machine.tensor_memory import TensorMeter as TensorMeter
from companion.course.ownership import check_out_dir as check_out_dir
from companion.course.ownership import saving as saving
from companion.course.paths import EXAMPLES, choose_model_cache
from companion.heap import free_memory as free_memory
from companion.heap import share_one_heap, trim
from companion.heap import trimming as trimming
from companion.hf.devices import best_device

if TYPE_CHECKING:  # Importing Trainer or its callbacks can start CUDA, before `setup` chooses.
    from transformers import Trainer

device = best_device
_WHY_GONE = "The library may have mended the fault, or the model may not have it."
_open_lines: set["StatusLine"] = set()


def setup() -> None:
    """Choose a device, seed the random generators and hide progress bars. Warnings still show."""
    share_one_heap()  # transformers loads each model in several threads.
    devices.prepare()
    choose_model_cache()
    go_offline_unless_the_hub_answers([has_model(name) for name in MANIFEST["models"]])
    for model_id in MANIFEST["models"]:
        if damaged := damaged_files(model_id):
            print(f"The cached {damaged[0]} of {model_id} is damaged. Run `companion fetch`.")
    # Arrow's own allocator keeps the memory that it frees, out of the reach of `free_memory`.
    pyarrow.set_memory_pool(pyarrow.system_memory_pool())
    # The lessons use this name because Colab's transformers does not know the newer one.
    warnings.filterwarnings("ignore", message="`gradient_checkpointing` is deprecated")
    transformers.set_seed(0)
    transformers.logging.disable_progress_bar()
    huggingface_hub.utils.disable_progress_bars()
    datasets.disable_progress_bars()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # Reading a local file needs no network.
    pandas.set_option("display.precision", 3, "display.max_colwidth", 120, "display.width", 140)


class _ShownWithoutTraceback(AssertionError):
    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}"]


class ResultMissed(_ShownWithoutTraceback):
    """A fix ran, but did not give the result that the lesson promises."""


class FaultIsGone(_ShownWithoutTraceback):
    """A failure that the lesson teaches did not happen."""


def expect_fault(seen: object, saw: object = "") -> None:
    """Assert that a silent fault has shown itself. A plain `assert` is for proving a fix."""
    if not seen:
        detail = f" It saw: {str(saw).rstrip('.')}." if str(saw) else ""
        raise FaultIsGone(f"This cell should show a fault, but does not.{detail} {_WHY_GONE}")


def verdict(holds: object, yes: str, no: str, *, required: bool) -> None:
    """Print the sentence that the numbers support. A miss stops the lesson only if `required`.

    A lesson can promise a result for its own data and model, but not for a learner's.
    """
    if required and not holds:
        raise ResultMissed(no)
    print(yes if holds else no)


def show_script(name: str) -> None:
    """Display one of the scripts in examples/. Its chores are only in a fold, with the rest."""
    code = (EXAMPLES / name).read_text(encoding="utf-8")
    page = f"```python\n{code}```"
    start, end = code.find("# The chores start here."), code.find("# The recipe starts here.")
    if start != -1:
        gap = "# Left out here: reading, holding out, resuming and saving. The whole file is below."
        recipe = f"```python\n{code[:start]}{gap}\n\n{code[end:]}```"
        page = f"{recipe}\n\n<details><summary>All of {name}</summary>\n\n{page}\n\n</details>"
    display({"text/markdown": page, "text/plain": code}, raw=True)


def record(**results: float) -> None:
    """Hand a lesson's key results to `companion run`, for its summary. Nothing is shown."""
    values = {name: round(float(value), 4) for name, value in results.items()}
    plain = {name: value if math.isfinite(value) else None for name, value in values.items()}
    display({"text/plain": ""}, metadata={"results": plain}, raw=True)


@contextmanager
def expect_error(kind: type[Exception], match: str) -> Iterator[None]:
    """Print the error that the block raises. Fail if it raises none, or another one."""
    try:
        yield
    except kind as error:
        if not re.search(match, str(error)):
            raise
        print(f"{type(error).__name__}: {error}")
        for line in list(_open_lines):
            line.close()
        traceback.clear_frames(error.__traceback__)  # The frames hold the activations.
    else:
        raise FaultIsGone(
            f"This cell should fail with {kind.__name__} ({match!r}), but it ran. {_WHY_GONE}"
        )


class StatusLine:
    """One line of progress that rewrites itself, and is gone when the work is done."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._shown_at = 0.0

    def show(self, text: str) -> None:
        if time.monotonic() - self._shown_at < 1:
            return
        self._shown_at = time.monotonic()
        if self._handle is None:
            self._handle = display({"text/plain": text}, raw=True, display_id=True)
            _open_lines.add(self)
        else:
            self._handle.update({"text/plain": text}, raw=True)

    def close(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/plain": ""}, raw=True)
        self._handle = None
        _open_lines.discard(self)


def quiet(trainer: "Trainer") -> "Trainer":
    """Swap Trainer's progress bar for a step counter. Its log stays in `state.log_history`."""
    from transformers import TrainerCallback

    class _StepCounter(TrainerCallback):
        def __init__(self) -> None:
            self.line = StatusLine()

        def on_substep_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            trim()  # Batches differ in length, which fragments the heap.

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.line.show(f"Training: step {state.global_step} of {state.max_steps}")
            trim()

        def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            self.line.close()

    printers = "ProgressCallback", "PrinterCallback", "_StepCounter"
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback).__name__.endswith(printers):
            trainer.remove_callback(callback)
    trainer.add_callback(_StepCounter())
    return trainer


def logged(trainer: "Trainer", key: str) -> dict[int, float]:
    """What Trainer logged under `key`, by step."""
    return {entry["step"]: entry[key] for entry in trainer.state.log_history if key in entry}
