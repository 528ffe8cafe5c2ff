"""What distillation and the LM head's fit share: the trainable parameters, and the Adam loop."""

from collections.abc import Callable

import torch
from torch import Tensor

from companion.heap import trim


class Correction:
    """A trainable change to each new embedding: a vector of its own, plus a shared linear map.

    A rare token is seen only a few times, and gets most of its correction through the shared map.
    The map reads `features`, which has F numbers for each token. It leaves out the tokens that
    the (N,) mask `exempt` marks.
    """

    def __init__(self, features: Tensor, width: int, exempt: Tensor | None = None) -> None:
        centred = features - features.mean(dim=0)  # (N, F)
        scaled = centred / centred.square().sum(dim=1).mean().sqrt().clamp(min=1e-12)
        self._features = torch.nn.functional.pad(scaled, (0, 1), value=1)  # (N, F + 1)
        if exempt is not None:
            self._features[exempt] = 0
        self.per_token = features.new_zeros(len(features), width, requires_grad=True)  # (N, D)
        self.shared = features.new_zeros(self._features.shape[1], width, requires_grad=True)

    def __call__(self) -> Tensor:
        return self.per_token + self._features @ self.shared  # (N, D)

    # A batch is far smaller than a large vocabulary, so these two do not build all N corrections.

    def of(self, tokens: Tensor) -> Tensor:
        """The same as `self()[tokens]`."""
        own = torch.nn.functional.embedding(tokens, self.per_token)
        return own + self._features[tokens] @ self.shared

    def scores(self, hidden: Tensor, base: Tensor) -> Tensor:
        """The same as `hidden @ (base + self()).T`."""
        return hidden @ (base + self.per_token).T + hidden @ self.shared.T @ self._features.T


def minimise(
    loss: Callable[[], Tensor],
    learning_rates: list[tuple[Tensor, float]],
    steps: int,
    on_step: Callable[[], object],
) -> None:
    """Run Adam, with a learning rate for each tensor, a short warm-up and a linear decay."""
    groups = [{"params": [tensor], "lr": rate} for tensor, rate in learning_rates]
    on_cpu = all(tensor.is_cpu for tensor, _ in learning_rates)
    optimizer = torch.optim.Adam(groups, betas=(0.8, 0.99), fused=on_cpu or None)
    for step in range(steps):
        for group, (_, rate) in zip(optimizer.param_groups, learning_rates, strict=True):
            group["lr"] = rate * min((step + 1) / 10, 1 - step / steps)
        optimizer.zero_grad()
        with torch.enable_grad():
            loss().backward()
        optimizer.step()
        if step % 5 == 0:
            trim()  # Batches vary in size, which fragments the heap.
        on_step()
