"""Fit the new output embeddings by softmax regression on cached states, which is convex."""

from collections.abc import Callable

import torch
from torch import Tensor

from companion.embeddings.method.closed_form import PrincipalComponents, piece_outputs
from companion.embeddings.method.new_embeddings import HiddenStates, NewEmbeddings
from companion.embeddings.method.optimization import Correction, minimise
from companion.embeddings.method.tokenized_corpus import TokenizedCorpus

_BATCH_SIZE = 768
_ALTERNATIVES = 32
_TRUE_WEIGHT = 0.2  # The token that really came next has this weight. The others share the rest.


def labels(new: NewEmbeddings, corpus: TokenizedCorpus, positions: Tensor) -> Tensor:
    """For each of (S,) positions, the class of its own token and then those of its alternatives.

    A state is costly, and one observed token says little about a thousand embeddings. Counting is
    cheap, so each state also learns from what follows the same words elsewhere in the corpus.
    """
    ids = torch.cat([corpus.ids[positions, None], corpus.alternatives(positions, _ALTERNATIVES)], 1)
    return new.classes[ids.to(new.model.device)]  # (S, 1 + A)


def fit(
    new: NewEmbeddings,
    states: HiddenStates,
    labels: Tensor,
    steps: int,
    generator: torch.Generator,
    on_step: Callable[[], object],
) -> Tensor:
    """Return output embeddings that predict `labels`, held near `new.outputs` by an L2 penalty."""
    components = PrincipalComponents(states.hidden)
    whitening, inverse = components.whitening()
    width = new.outputs.shape[1]
    correction = Correction(torch.cat(piece_outputs(new), dim=1), width)
    bias = new.outputs.new_zeros(len(new.ids), 1, requires_grad=True)  # (N, 1)
    # The fit works in the whitened basis, because a batch is cheaper to convert than N embeddings.
    initial, bias_direction = new.outputs @ inverse, components.bias_direction @ inverse

    def change() -> Tensor:
        return correction() + bias * bias_direction  # (N, D)

    def loss() -> Tensor:
        index = torch.randint(len(labels), (_BATCH_SIZE,), generator=generator).to(new.model.device)
        batch = states.take(index)
        logits = new.class_logits(batch, batch.hidden @ whitening.T @ (initial + change()).T)
        scores = logits.log_softmax(dim=1).gather(1, labels[index])  # (S, 1 + A)
        likelihood = _TRUE_WEIGHT * scores[:, 0].mean() + (1 - _TRUE_WEIGHT) * scores[:, 1:].mean()
        penalties = (0.3, correction.per_token), (3, correction.shared), (0.1, bias)
        return sum(k * part.square().sum() for k, part in penalties) / len(labels) - likelihood

    rate = 0.5 / width**0.5
    rates = [(correction.per_token, rate), (correction.shared, rate), (bias, 0.06)]
    minimise(loss, rates, steps, on_step)
    return (new.outputs + change() @ whitening).detach()
