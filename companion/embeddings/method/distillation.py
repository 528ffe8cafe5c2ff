"""Train the new input embeddings so that the model reads a text as it did with the old tokenizer.

This is Token Distillation (Dobler et al., arXiv 2505.20133). The teacher is the model reading old
tokens, and the student is the same model reading new ones. A whole hidden state is a far richer
target than a next token, and only the early layers have to run.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from companion.embeddings.method.new_embeddings import HiddenStates, NewEmbeddings
from companion.embeddings.method.optimization import Correction, minimise
from companion.embeddings.method.tokenized_corpus import TokenizedCorpus

_BATCHES_PER_TEACHER_PASS = 4  # Larger matrices multiply more efficiently.
_KL_WEIGHT = 0.4
_KL_BATCH_SIZE = 256
_KL_TEMPERATURE = 2  # So that a token is held where it is improbable too, as in other domains.


class Stage(NamedTuple):
    """The settings of one round of distillation."""

    batch_size: int  # windows
    length: int  # tokens in a window
    depth: float  # the share of the layers after which states are compared
    learning_rate: float


class _Batch(NamedTuple):
    ids: Tensor  # (B, 1 + T): a start token and a window of new ids
    compared: Tensor  # (B, 1 + T): true at the P places that the teacher has a state for
    teacher: Tensor  # (P, D)


def distil(
    new: NewEmbeddings,
    corpus: TokenizedCorpus,
    states: HiddenStates,
    stage: Stage,
    steps: int,
    on_step: Callable[[], object],
) -> Tensor:
    """Return better input embeddings, of shape (N, D).

    A tied model also predicts with them. There, a KL divergence keeps their predictions from
    `states` close to those of `new.outputs`.
    """
    initial, width = new.inputs, new.inputs.shape[1]
    batches = _batches(new, corpus, stage)
    # The shared map mends a mean of several pieces. A token of one piece has no such error.
    is_one_piece = torch.tensor([len(pieces) == 1 for pieces in new.spellings])
    correction = Correction(initial, width, exempt=is_one_piece.to(initial.device))
    scale = new.model.inputs[:: 1 + len(new.model.inputs) // 4096].float().std()
    base = initial / scale  # The embeddings are `scale * (base + correction())`.

    def state_loss() -> Tensor:
        batch = next(batches)
        embeddings, classes = new.embed(batch.ids, initial), new.classes[batch.ids]
        is_new = classes > 0  # (B, 1 + T)
        embeddings[is_new] += scale * correction.of(classes[is_new] - 1)
        student = new.model.early_states(embeddings, stage.depth)[batch.compared]  # (P, D)
        return _relative_squared_error(student, batch.teacher)

    def kl_divergence() -> Tensor:
        index = torch.randint(len(states.hidden), (_KL_BATCH_SIZE,), generator=corpus.generator)
        batch = states.take(index.to(initial.device))
        student_scores = correction.scores(scale * batch.hidden, base)  # (S, N)
        teacher_scores = batch.hidden @ new.outputs.T
        student, teacher = (  # (S, 1 + N)
            (new.class_logits(batch, scores) / _KL_TEMPERATURE).log_softmax(dim=1)
            for scores in (student_scores, teacher_scores)
        )
        return (teacher.exp() * (teacher - student)).sum(dim=1).mean()

    def loss() -> Tensor:
        if new.model.tied:
            return state_loss() + _KL_WEIGHT * kl_divergence()
        return state_loss()

    shared_rate = 4 * stage.learning_rate / width**0.5
    rates = [(correction.per_token, stage.learning_rate), (correction.shared, shared_rate)]
    with sdpa_kernel(SDPBackend.MATH):  # On short windows, the fused kernel's gradient is slower.
        minimise(loss, rates, steps, on_step)
    return (initial + scale * correction()).detach()


def _relative_squared_error(student: Tensor, teacher: Tensor) -> Tensor:
    sizes = teacher.square().sum(dim=1).clamp(min=1e-12)
    return ((student - teacher).square().sum(dim=1) / sizes).sum() / max(len(sizes), 1)


def _batches(new: NewEmbeddings, corpus: TokenizedCorpus, stage: Stage) -> Iterator[_Batch]:
    """Windows of new ids without end, and the teacher's states on the same text.

    States are compared where both tokenizers end a token. Places before a window's first new token
    are left out, because no new embedding affects them.
    """
    model, old_start, new_start = new.model, new.mapping.old_start, new.mapping.new_start
    most = model.max_length - 1
    count = _BATCHES_PER_TEACHER_PASS * stage.batch_size
    for windows in corpus.windows(new.ids, count, min(stage.length, most)):  # (W, T)
        spelt, ends = zip(*map(new.mapping.to_old_ids, windows.tolist()), strict=True)
        # Truncating the longest quarter of the windows costs less than padding the others to match.
        length = min(sorted(map(len, spelt))[len(spelt) * 3 // 4], most)
        # The first position is an attention sink, unlike any other, so a start token takes it.
        old_ids = [[old_start, *ids, *[old_start] * length][: length + 1] for ids in spelt]
        new_ids = torch.nn.functional.pad(windows, (1, 0), value=new_start).to(model.device)
        partners = torch.tensor([[-1, *row] for row in ends], device=model.device) + 1  # (W, 1 + T)
        affected = new.classes[new_ids].cumsum(dim=1) > 0  # (W, 1 + T)
        compared = affected & (partners > 0) & (partners <= length)
        with torch.no_grad():
            old_inputs = model.inputs[torch.tensor(old_ids, device=model.device)]
            states = model.early_states(old_inputs, stage.depth)  # (W, 1 + length, D)
        for rows in torch.arange(count, device=model.device).split(stage.batch_size):
            window, position = torch.where(compared[rows])
            teacher = states[rows[window], partners[rows[window], position]]
            yield _Batch(new_ids[rows], compared[rows], teacher)
