"""How a new vocabulary maps onto the old one, and the embeddings that are being built for it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from companion.embeddings.method.frozen_model import FrozenModel
from companion.tokenizer.vocabulary import Vocabulary


class TokenMapping(NamedTuple):
    """Every id of the new model either keeps an old embedding, or is spelt in old tokens."""

    old: Vocabulary
    new: Vocabulary
    kept: dict[int, int]  # new id -> the old id whose embedding is copied
    spellings: dict[int, list[int]]  # new id -> the old ids that spell its token
    old_start: int  # the id that is put before a text
    new_start: int

    def to_old_ids(self, ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """The same text in old ids, and for each of `ids` the old position that ends with it.

        That position is -1 where a new token ends in the middle of an old one.
        """
        old, new, kept, spellings, *_ = self
        old_ids: list[int] = []
        positions: list[int] = []
        for is_added, group in itertools.groupby(ids, new.added.__contains__):
            if is_added:
                for token_id in group:
                    old_ids += [kept[token_id]] if token_id in kept else spellings[token_id]
                    positions.append(len(old_ids) - 1)
                continue
            texts = [new.texts[token_id] for token_id in group]
            spelt = old.spell(b"".join(texts))
            ends = itertools.accumulate(len(old.texts[token_id]) for token_id in spelt)
            ending_at = {end: len(old_ids) + index for index, end in enumerate(ends)}
            positions += [ending_at.get(end, -1) for end in itertools.accumulate(map(len, texts))]
            old_ids += spelt
        return old_ids, positions


class HiddenStates(NamedTuple):
    """Final hidden states, with the kept tokens' part of each softmax, which never changes."""

    hidden: Tensor  # (S, D)
    kept_logsumexp: Tensor  # (S,)

    def take(self, index: Tensor) -> "HiddenStates":
        return HiddenStates(self.hidden[index], self.kept_logsumexp[index])

    def concat(self, other: "HiddenStates") -> "HiddenStates":
        return HiddenStates(*(torch.cat(pair) for pair in zip(self, other, strict=True)))


class NewEmbeddings:
    """The embeddings and LM head biases of the tokens in `ids`, kept outside the model."""

    def __init__(self, model: FrozenModel, mapping: TokenMapping) -> None:
        self.model, self.mapping = model, mapping
        self.ids = sorted(mapping.spellings)
        # SmolLM2 has no token for some control bytes, so their spellings are empty.
        self.spellings = [mapping.spellings[i] or [mapping.old_start] for i in self.ids]
        count, device = len(self.ids), model.device
        old_ids = [mapping.kept.get(i, 0) for i in range(len(mapping.kept) + count)]
        self._old_ids = torch.tensor(old_ids, device=device)  # (W,)
        # In `class_logits`, the kept tokens together are class 0, and the new ones are 1 to N.
        self.classes = torch.zeros_like(self._old_ids)  # (W,)
        self.classes[self.ids] = torch.arange(count, device=device) + 1
        self.inputs = torch.zeros(count, model.inputs.shape[1], device=device)  # (N, D)
        self.outputs = torch.zeros(count, model.outputs.shape[1], device=device)  # (N, D)
        self.bias = torch.zeros(count, device=device)  # (N,)

    def embed(self, ids: Tensor, inputs: Tensor) -> Tensor:
        """Look up (B, T) ids of the new vocabulary, with `inputs` for the new tokens."""
        classes = self.classes[ids]
        if_new = torch.nn.functional.embedding((classes - 1).clamp(min=0), inputs)  # (B, T, D)
        return torch.where(classes[..., None] > 0, if_new, self.model.inputs[self._old_ids[ids]])

    @torch.no_grad()
    def hidden_states(self, ids: Tensor) -> HiddenStates:
        """The B * T states from which the model would predict each of (B, T) ids."""
        shifted = ids.to(self.model.device).roll(1, dims=1)
        shifted[:, 0] = self.mapping.new_start
        hidden = self.model.final_states(self.embed(shifted, self.inputs)).flatten(0, 1)  # (S, D)
        kept_parts = self._old_ids[self.classes == 0].split(4096)
        sums = [self.model.logits(hidden, part).logsumexp(dim=1) for part in kept_parts]
        return HiddenStates(hidden, torch.stack(sums).logsumexp(dim=0))

    def class_logits(self, states: HiddenStates, scores: Tensor) -> Tensor:
        """The (S, 1 + N) logits of the classes, from the states times the new output embeddings."""
        logits = scores + self.bias * self.model.logit_scale  # (S, N)
        return torch.cat([states.kept_logsumexp[:, None], logits], dim=1)

    @torch.no_grad()
    def write_to_model(self) -> None:
        """Resize the model, and put the kept embeddings and the new ones in their places."""
        model = self.model.model
        moved = [new_id for new_id, old_id in self.mapping.kept.items() if new_id != old_id]
        before = [self.model.inputs, self.model.outputs, self.model.bias]  # (V, D), (V, D), (V,)
        copies = [None if weight is None else weight[self._old_ids[moved]] for weight in before]
        with torch.random.fork_rng(devices=[]):  # Resizing draws random values, which go unused.
            model.resize_token_embeddings(len(self._old_ids), mean_resizing=False)
        head = model.get_output_embeddings()
        after = [model.get_input_embeddings().weight, head.weight, head.bias]
        built = [self.inputs, self.outputs, self.bias]
        for weight, copied, new in zip(after, copies, built, strict=True):
            if weight is not None:
                weight[moved], weight[self.ids] = copied, new.to(weight)
