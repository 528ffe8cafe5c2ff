"""A causal language model as a fixed function from embeddings to hidden states.

New embeddings stay outside the model until they are finished, so a run that fails or is
interrupted leaves the model as it was.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from companion.errors import CompanionError
from companion.heap import trim
from companion.hf.devices import has_native_bfloat16
from companion.hf.loading import without_hub_kernels
from companion.hf.models import is_causal_lm, is_tied, max_positions


class _StopForward(Exception):
    """Ends a forward pass once the wanted state has been seen."""


class FrozenModel:
    """A model's embeddings, LM head and hidden states, found without relying on layers' names."""

    def __init__(self, model: PreTrainedModel, tied: bool) -> None:
        self.model, self.tied, self.max_length = model, tied, max_positions(model) or 2048
        self._embedding, self._head = model.get_input_embeddings(), model.get_output_embeddings()
        self.inputs: Tensor = self._embedding.weight  # (V, D)
        self.outputs: Tensor = self._head.weight  # (V, D)
        self.bias: Tensor | None = self._head.bias  # (V,)
        self.device = self.inputs.device
        depth = model.config.get_text_config().num_hidden_layers
        stacks = (m for m in model.modules() if isinstance(m, nn.ModuleList))
        self._layers = next((m for m in stacks if len(m) == depth), None)
        self._input_scale = self.logit_scale = 1.0
        self._calibrate()

    def early_states(self, embeddings: Tensor, share: float) -> Tensor:
        """The (B, T, D) states after this share of the layers, and after two at least."""
        assert self._layers is not None
        depth = max(2, math.ceil(share * len(self._layers)))
        above = self._layers[depth] if depth < len(self._layers) else self._head
        return self._input_of(above, embeddings)

    def final_states(self, embeddings: Tensor) -> Tensor:
        """The LM head's (B, T, D) input, scaled so that a state times an embedding is a logit."""
        return self._input_of(self._head, embeddings) * self.logit_scale

    def logits(self, states: Tensor, ids: Tensor | slice = slice(None)) -> Tensor:
        """The logits of these ids, or of all of them, from (S, D) final states."""
        # Casting the whole matrix to float32 would take too much memory, so only a subset is cast.
        weight = self.outputs[ids] if isinstance(ids, slice) else self.outputs[ids].float()
        scores = (states.to(weight) @ weight.T).float()  # (S, len(ids))
        return scores if self.bias is None else scores + self.bias[ids] * self.logit_scale

    def _input_of(self, module: nn.Module, embeddings: Tensor) -> Tensor:
        seen = []

        def stop(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            seen.append(args[0] if args else kwargs["hidden_states"])
            raise _StopForward

        scaled = (embeddings * self._input_scale).to(self.inputs.dtype)  # (B, T, D)
        mask = torch.ones(embeddings.shape[:2], dtype=torch.long, device=self.device)
        with module.register_forward_pre_hook(stop, with_kwargs=True), suppress(_StopForward):
            self.model(inputs_embeds=scaled, attention_mask=mask, use_cache=False)
        return seen[0].float().to(self.device)

    @torch.no_grad()
    def _calibrate(self) -> None:
        """Measure how the model scales embeddings and logits, and check that it does no more."""
        name = type(self.model).__name__
        ids = torch.linspace(0, len(self.inputs) - 1, 10, device=self.device).long()[None, 1:-1]
        embeddings = self.inputs[ids].float()  # (1, T, D)
        self._input_scale = _norm_ratio(self._embedding(ids), embeddings)
        logits = self.model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits.float()
        if not logits.isfinite().all():
            raise CompanionError(f"This {name} gives logits that are not finite. See lesson 03.")
        states = self._input_of(self._head, embeddings)
        unscaled = self._head(states.to(self.outputs)).float()  # (1, T, V)
        self.logit_scale = _norm_ratio(logits, unscaled)
        tolerance = 1e-3 if self.inputs.dtype == torch.float32 else 5e-2
        if not _close(self._input_of(self._head, embeddings[:, :4]), states[:, :4], tolerance):
            raise CompanionError(f"This {name} reads ahead, so it is not a causal language model.")
        capped = getattr(self.model.config.get_text_config(), "final_logit_softcapping", None)
        if capped or not _close(unscaled * self.logit_scale, logits, tolerance):
            raise CompanionError(
                f"{name} is not supported: its logits do not come straight from its LM head."
            )
        if self._layers is None:
            raise CompanionError(f"{name} is not supported: it has no plain stack of layers.")


@contextmanager
def freeze(model: PreTrainedModel) -> Iterator[FrozenModel]:
    """Turn off dropout and gradients, and cast half precision to float32, until the block ends."""
    check_supported(model)
    tied = is_tied(model)  # Casting would separate two parameters that share their memory.
    modes = [(module, module.training) for module in model.modules()]
    weights = [(weight, weight.dtype, weight.requires_grad) for weight in model.parameters()]
    # float16 gradients underflow. Older CPUs, and GPUs as old as a T4, only emulate bfloat16.
    to_cast = {torch.float16} | (set() if has_native_bfloat16(model.device) else {torch.bfloat16})
    layers = (m for m in model.modules() if m is not model.get_output_embeddings())
    on_cpu = [m.weight for m in layers if isinstance(m, nn.Linear) and model.device.type == "cpu"]
    try:
        with without_hub_kernels(model):
            model.eval().requires_grad_(False)
            for weight, dtype, _ in weights:
                if dtype in to_cast:
                    weight.data = weight.data.float()
            for weight in on_cpu:  # A CPU multiplies by a matrix faster if it is stored by columns.
                weight.data = weight.data.T.contiguous().T
            trim()  # Each copy leaves a hole in the heap.
            yield FrozenModel(model, tied)
    finally:
        for weight, dtype, trainable in weights:
            weight.data = weight.data.to(dtype)
            weight.requires_grad_(trainable)
        for weight in on_cpu:
            weight.data = weight.data.contiguous()
        for module, training in modes:
            module.training = training
        trim()


def check_supported(model: PreTrainedModel) -> None:
    if hasattr(model, "peft_config"):
        raise CompanionError(
            "This model has a PEFT adapter. Merge it first, with `model.merge_and_unload()`, and "
            "pass the result."
        )
    if getattr(model, "is_quantized", False):
        raise CompanionError("This model is quantized. Use the full-precision one, then quantize.")
    if not (is_causal_lm(model) and isinstance(model.get_output_embeddings(), nn.Linear)):
        raise CompanionError(
            f"Expected a causal language model, as AutoModelForCausalLM loads, but got a "
            f"{type(model).__name__}."
        )
    if len({weight.device for weight in model.parameters()}) > 1:
        raise CompanionError("This model is spread over several devices. Load it onto one.")
    tied = is_tied(model)
    if getattr(model.config, "tie_word_embeddings", tied) != tied:
        raise CompanionError(
            f"This model's embedding and head are {'one tensor' if tied else 'separate tensors'}, "
            f"but its config says otherwise. Set model.config.tie_word_embeddings = {tied}."
        )


def _norm_ratio(values: Tensor, base: Tensor) -> float:
    return float(values.float().norm() / base.norm())


def _close(values: Tensor, expected: Tensor, tolerance: float) -> bool:
    return bool((values - expected).norm() <= tolerance * expected.norm())
