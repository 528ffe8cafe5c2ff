"""The stages in order: initialise in closed form, distil, fit the LM head, and distil again."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from companion.embeddings.method import closed_form, lm_head
from companion.embeddings.method.distillation import Stage, distil
from companion.embeddings.method.new_embeddings import HiddenStates, NewEmbeddings
from companion.embeddings.method.tokenized_corpus import TokenizedCorpus
from companion.errors import CompanionError

# `steps` is the unit of effort, which is shared out between the stages.
STATES_PER_STEP = 36
_UPDATES_PER_STEP = 0.3  # in each round of distillation
_INITIAL_STATES = 1500
_MAX_CONTEXT = 96  # A cached state is computed from at most this many tokens.
_MAX_CACHED_FLOATS = 2**28  # That is 1 GB.
_ENGLISH_SHARE = 0.2  # of the states that the LM head is fitted on
# Short windows cheaply teach what each token means. Long ones then teach how it is read from afar.
_FIRST = Stage(batch_size=16, length=8, depth=0.25, learning_rate=0.06)
_SECOND = Stage(batch_size=5, length=32, depth=0.4, learning_rate=0.03)

Progress = Callable[[float], object]  # It is called with the share of the work just done.


@torch.no_grad()
def build_embeddings(
    new: NewEmbeddings,
    corpus: TokenizedCorpus,
    english_texts: Sequence[str],
    steps: int,
    progress: Progress,
) -> None:
    """Set `new.inputs`, `new.outputs` and `new.bias`.

    Hidden states from `english_texts` are mixed in throughout. Without them, nothing would keep the
    new tokens improbable in the language that the model already knew.
    """
    english = TokenizedCorpus(new.mapping.new, english_texts, seed=0)
    new.inputs = closed_form.input_embeddings(new)
    english_states, positions = cache_states(new, english, _INITIAL_STATES)
    english_labels = lm_head.labels(new, english, positions)  # (S, 1 + A)
    english_labels[:, 1:] = english_labels[:, :1]  # The text is too short to have alternatives.
    states = cache_states(new, corpus, _INITIAL_STATES)[0].concat(english_states)
    components = closed_form.PrincipalComponents(states.hidden)
    new.outputs, new.bias = closed_form.output_embeddings(new, corpus.counts, components)

    def tie() -> None:
        if new.model.tied:
            new.inputs = components.tie(new.inputs, new.outputs)

    def on_step(share: float, stage_steps: int) -> Callable[[], object]:
        return lambda: progress(share / stage_steps)

    tie()
    if steps and corpus.counts[new.ids].any():
        updates = math.ceil(_UPDATES_PER_STEP * steps)
        new.inputs = distil(new, corpus, states, _FIRST, updates, on_step(0.25, updates))

        # The states are computed again, so that the LM head is fitted to the distilled inputs.
        count = min(steps * STATES_PER_STEP, _MAX_CACHED_FLOATS // new.outputs.shape[1])
        states, positions = cache_states(new, corpus, count, lambda share: progress(0.25 * share))
        english_count = round(len(positions) * _ENGLISH_SHARE / (1 - _ENGLISH_SHARE))
        repeated = torch.arange(english_count, device=new.model.device) % len(english_labels)
        labels = torch.cat([lm_head.labels(new, corpus, positions), english_labels[repeated]])
        states, head_steps = states.concat(english_states.take(repeated)), lm_head_steps(steps)
        new.outputs = lm_head.fit(
            new, states, labels, head_steps, corpus.generator, on_step(0.05, head_steps)
        )
        tie()
        new.inputs = distil(new, corpus, states, _SECOND, updates, on_step(0.45, updates))
    if new.model.tied:
        new.outputs = new.inputs
    if not (new.inputs.isfinite().all() and new.outputs.isfinite().all()):
        raise CompanionError(
            "The model gave NaN or infinity on this corpus, so nothing was changed. See lesson 03."
        )


def cache_states(
    new: NewEmbeddings, corpus: TokenizedCorpus, count: int, progress: Progress = lambda _: None
) -> tuple[HiddenStates, Tensor]:
    """Return about `count` final hidden states, and the (S,) corpus positions that they predict."""
    chunks = corpus.chunks(count, min(_MAX_CONTEXT, new.model.max_length))
    hidden = new.outputs.new_empty(chunks.numel(), new.outputs.shape[1])  # (S, D)
    states, done = HiddenStates(hidden, hidden.new_empty(len(hidden))), 0
    for batch in chunks.split(8):  # (B, T)
        for whole, part in zip(states, new.hidden_states(corpus.ids[batch]), strict=True):
            whole[done : done + len(part)] = part
        done += batch.numel()
        progress(len(batch) / len(chunks))
    return states, chunks.flatten()


def lm_head_steps(steps: int) -> int:
    """The fit needs about a hundred steps to converge, and only a few more with more states."""
    return min(2 * steps, 90 + steps // 16)
