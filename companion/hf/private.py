"""The private attributes and inner functions of other libraries. Each has a test of its own.

None is read with a default: if a library drops one, the `AttributeError` must be heard. Two are
marks whose absence is an answer (`was_loaded`, `runs_under_autocast`), so only a test can notice.
"""

from typing import Any

import numpy as np
import torch
from transformers import (
    PreTrainedTokenizerBase,
    ProcessorMixin,
    Trainer,
    TrainingArguments,
    modeling_utils,
    trainer_utils,
)


def set_gpu_count(args: TrainingArguments, count: int) -> None:
    """Set how many GPUs this one process shares each batch among."""
    del args._n_gpu  # Assigning alone would not notice that the name is gone.
    args._n_gpu = count


def wrap_for_training(trainer: Trainer) -> torch.nn.Module:
    """The model as Trainer would run it, which on several GPUs is inside DataParallel."""
    return trainer._wrap_model(trainer.model)


def prepare_inputs(trainer: Trainer, inputs: Any) -> Any:
    """A batch as `compute_loss` gets it."""
    return trainer._prepare_inputs(inputs)


def users_scheduler(trainer: Trainer) -> Any:
    """The scheduler that the user gave, if any. Trainer makes its own anew for each run."""
    return None if trainer._created_lr_scheduler else trainer.lr_scheduler


def saving_methods(trainer: Trainer) -> tuple[Any, Any]:
    return trainer.save_model, trainer._save


def align_special_tokens(trainer: Trainer) -> None:
    """Copy the tokenizer's special ids into the model's configs, as `train` does first of all."""
    is_known = isinstance(trainer.processing_class, PreTrainedTokenizerBase | ProcessorMixin)
    if is_known and hasattr(getattr(trainer.model, "config", None), "get_text_config"):
        trainer_utils.align_special_tokens(trainer.model, trainer.processing_class)


def drop_tied_weights(model: Any) -> dict[str, torch.Tensor]:
    """The weights that `save_pretrained` would write. It raises if it cannot explain a tie."""
    return modeling_utils.remove_tied_weights_from_state_dict(model.state_dict(), model)


def was_loaded(weight: torch.Tensor) -> bool:
    """Whether `from_pretrained` filled this weight from a file. Copying a weight loses the mark."""
    return "_is_hf_initialized" in vars(weight)


def model_classes(auto_class: Any, config: Any) -> Any:
    """The class, or the tuple of classes, that an auto class loads for a config."""
    return auto_class._model_mapping.get(type(config), ())


def stored_positions(dataset: Any) -> np.ndarray | None:
    """Where each row of a shuffled or filtered data set lies in its Arrow table."""
    return None if dataset._indices is None else dataset._indices.column(0).to_numpy()


def gradient_hooks(weight: torch.Tensor) -> tuple[Any, Any]:
    """The hooks that run before a gradient is stored, and after. Each is a dict, or None."""
    return weight._backward_hooks, weight._post_accumulate_grad_hooks


def process_group_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def runs_under_autocast(model: torch.nn.Module) -> bool:
    """Whether an earlier run in mixed precision has left its wrapper around `forward`."""
    return hasattr(model, "_original_forward")
