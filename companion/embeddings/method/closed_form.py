"""Initialise the new embeddings from those of the old pieces, and from the corpus's counts.

A token's input embedding should mean what its pieces meant. Its output embedding should score high
where its first piece did, scaled down by how often the rest of the token follows that piece.
"""

from collections import Counter

import torch
from torch import Tensor

from companion.embeddings.method.new_embeddings import NewEmbeddings

_UNSEEN_LOG_PRIOR = -10.0  # It is for an added token that never occurs in the corpus.


class PrincipalComponents:
    """An uncentred PCA of final hidden states. Only the directions that they use affect a logit."""

    def __init__(self, hidden: Tensor) -> None:
        sample = hidden[:: 1 + len(hidden) // 20_000].cpu().double()  # (S, D)
        eigenvalues, eigenvectors = torch.linalg.eigh(sample.T @ sample / len(sample))
        self._eigenvalues = eigenvalues.clamp(min=0).float().to(hidden.device)  # (D,)
        self._eigenvectors = eigenvectors.float().to(hidden.device)  # (D, D)
        # The largest 1% are left out, because in GPT-2 one eigenvalue is 98% of the sum.
        self._damping_unit = 6 * self._eigenvalues[: len(eigenvalues) * 99 // 100].mean()
        # Every state times this (D,) vector is close to 1, so adding it acts as a bias would.
        self.bias_direction = hidden.mean(dim=0) @ self._scaling(1 / self._damped(0.01))

    def tie(self, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Blend (N, D) embeddings: `outputs` along the large components, and `inputs` elsewhere."""
        return inputs + (outputs - inputs) @ self._scaling(self._eigenvalues / self._damped(1))

    def whitening(self) -> tuple[Tensor, Tensor]:
        """A (D, D) change of basis in which no direction dominates the logits, and its inverse."""
        sizes = self._damped(10).sqrt()
        return (self._eigenvectors / sizes).T, self._eigenvectors * sizes

    def _damped(self, damping: float) -> Tensor:
        return self._eigenvalues + damping * self._damping_unit

    def _scaling(self, factors: Tensor) -> Tensor:
        return self._eigenvectors * factors @ self._eigenvectors.T  # (D,) -> (D, D)


def input_embeddings(new: NewEmbeddings) -> Tensor:
    """The mean of the pieces, weighted 1, 2, 4… because a word is understood at its last piece."""
    doubling = 2.0 ** torch.arange(-63, 1, device=new.model.device)
    means = []
    for pieces in (spelling[-len(doubling) :] for spelling in new.spellings):
        weights = doubling[-len(pieces) :]
        means.append(weights / weights.sum() @ new.model.inputs[pieces].float())
    return torch.stack(means)  # (N, D)


def piece_outputs(new: NewEmbeddings) -> tuple[Tensor, Tensor]:
    """The (N, D) output embeddings of the first pieces, and the centred means of the others'."""
    outputs = new.model.outputs  # (V, D)
    centre = outputs.mean(dim=0, dtype=torch.float32)
    rest = [outputs[p[1:]].float().mean(dim=0) if p[1:] else centre for p in new.spellings]
    return outputs[[pieces[0] for pieces in new.spellings]].float(), torch.stack(rest) - centre


def output_embeddings(
    new: NewEmbeddings, counts: Tensor, components: PrincipalComponents
) -> tuple[Tensor, Tensor]:
    """Embeddings and biases that give a token its first piece's logit plus log P(token | piece)."""
    first, rest = piece_outputs(new)
    outputs, priors = first + 0.05 * rest, _log_priors(new, counts.tolist())  # (N, D), (N,)
    if new.model.bias is None:
        return outputs + priors[:, None] * components.bias_direction, torch.zeros_like(priors)
    bias = new.model.bias[[pieces[0] for pieces in new.spellings]].float()
    return outputs, bias + priors / new.model.logit_scale


def _log_priors(new: NewEmbeddings, counts: list[int]) -> Tensor:
    kept, added = new.mapping.kept, new.mapping.new.added
    old_counts = Counter({old_id: counts[i] for i, old_id in kept.items() if i < len(counts)})
    for token_id, pieces in zip(new.ids, new.spellings, strict=True):
        for piece in pieces:
            old_counts[piece] += counts[token_id]
    shares = [
        (counts[token_id] + 0.1) / (old_counts[pieces[0]] + 1)
        for token_id, pieces in zip(new.ids, new.spellings, strict=True)
    ]
    priors = torch.tensor(shares).log()
    priors[torch.tensor([i in added and not counts[i] for i in new.ids])] = _UNSEEN_LOG_PRIOR
    return priors.to(new.model.device)
