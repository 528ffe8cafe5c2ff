"""The steps that `extend` and `transplant` share: load, build embeddings, evaluate and save."""

import json
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from companion.corpus import Corpus
from companion.embeddings import files
from companion.embeddings.method.frozen_model import check_supported, freeze
from companion.embeddings.method.new_embeddings import NewEmbeddings, TokenMapping
from companion.embeddings.method.recipe import build_embeddings
from companion.embeddings.method.tokenized_corpus import TokenizedCorpus
from companion.embeddings.passages import sample_passages
from companion.embeddings.report import Adapted, Change, evaluate
from companion.errors import CompanionError
from companion.evaluation import ordinary
from companion.folders import MODEL_FILES, user_path, whole_folder
from companion.heap import free_memory
from companion.helpers.tokens import row_count
from companion.hf.tokens import is_placeholder
from companion.tokenizer import llama_cpp
from companion.tokenizer.stored_counts import is_count_table
from companion.tokenizer.vocabulary import Vocabulary

SPECIAL_IDS = ("eos_token_id", "bos_token_id", "pad_token_id", "unk_token_id")
_MAX_HELD_OUT_PASSAGES = 8
_ENGLISH_HELD_OUT = 6
# We never write these, so we may not remove them. An old pytorch_model.bin does no harm, because
# from_pretrained prefers safetensors.
_LOADED_FIRST = {
    "adapter_config.json": "an adapter, which from_pretrained would load over the new model",
    "tekken.json": "a Mistral tokenizer, which from_pretrained can load in place of the new one",
}


class Adaptation:
    """A sample of the corpus, split into passages to learn from and passages to evaluate on."""

    def __init__(self, corpus: Corpus, column: str | None, seed: int, progress: bool) -> None:
        self.corpus, self._seed, self._progress = corpus, seed, progress
        if table := next(filter(is_count_table, corpus.files), None):
            raise CompanionError(f"{table} holds word counts, but a model needs running text.")
        self.say("Reading the corpus")
        passages = sample_passages(corpus, column, seed)
        if len(passages) < 2:
            raise CompanionError(
                "The corpus is too small to learn from and to hold some text out. It needs a few "
                "thousand characters at least, and works best with a few million."
            )
        count = min(_MAX_HELD_OUT_PASSAGES, 1 + len(passages) // 10)
        self.held_out, self.passages = passages[:count], passages[count:]
        read = f"read {corpus.rows_read:,} rows, and skipped {corpus.empty_rows:,} that were empty"
        corpus.notes.insert(0, read)

    def say(self, what: str) -> None:
        if self._progress:
            print(what, file=sys.stderr)

    def warn(self, note: str) -> None:
        """Say it now, while the run can still be stopped, and again in the report."""
        self.say(f"Note: {note}.")
        self.corpus.note(note)

    def warn_about_export(self, folder: Path) -> None:
        for obstacle in llama_cpp.obstacles(folder):
            self.warn(f"{obstacle.problem}. {obstacle.advice}")

    def apply(self, model: PreTrainedModel, mapping: TokenMapping, steps: int) -> list[Change]:
        """Give `model` the new vocabulary. Return the change on the corpus and on English."""
        english = ordinary.paragraphs()
        tests = self.held_out, english[:_ENGLISH_HELD_OUT]
        free_memory()
        with freeze(model) as frozen:
            self.say("Scoring the model on held-out text")
            before = [evaluate(frozen, mapping.old, mapping.old_start, texts) for texts in tests]
            new = NewEmbeddings(frozen, mapping)
            if new.ids:
                self.say(f"Building {len(new.ids):,} embeddings")
                tokenized = TokenizedCorpus(mapping.new, self.passages, self._seed)
                self._note_unseen(tokenized, mapping)
                with self._progress_bar(steps) as bar:
                    build_embeddings(new, tokenized, english[_ENGLISH_HELD_OUT:], steps, bar.update)
                del tokenized
        free_memory()
        new.write_to_model()
        del new
        free_memory()
        with freeze(model) as frozen:
            self.say("Scoring it again")
            after = [evaluate(frozen, mapping.new, mapping.new_start, texts) for texts in tests]
        changes = [
            Change(len("".join(texts).encode()), *first, *second)
            for texts, first, second in zip(tests, before, after, strict=True)
        ]
        if changes[1].bits_per_byte_after > 1.25 * changes[1].bits_per_byte_before:
            self.corpus.note("the model has lost much of its English; keep the original for that")
        return changes

    def _note_unseen(self, tokenized: TokenizedCorpus, mapping: TokenMapping) -> None:
        new = mapping.new
        words = [i for i in mapping.spellings if i not in new.added and len(new.texts[i]) > 1]
        unseen = int((tokenized.counts[words] == 0).sum())
        if unseen > len(words) / 10:
            self.corpus.note(
                f"{unseen:,} new tokens never occur in the corpus, so are only guessed"
            )

    def _progress_bar(self, steps: int) -> tqdm:
        look = "{l_bar}{bar}| {elapsed} so far, {remaining} to go"
        interval = 0.2 if sys.stderr.isatty() else 10  # A log file should not fill up.
        hidden = not (self._progress and steps)
        return tqdm(total=1.001, bar_format=look, mininterval=interval, leave=False, disable=hidden)


@contextmanager
def staging_folder(out: str | Path | None, overwrite: bool, inputs: list[Path]) -> Iterator[Path]:
    """A folder whose files go to `out`, or that is thrown away if there is no `out`."""
    if out is not None:
        for name, effect in _LOADED_FIRST.items():
            if (path := user_path(out) / name).exists():
                raise CompanionError(
                    f"{path} belongs to {effect}. Choose another folder, or move that file away."
                )
        with whole_folder(out, MODEL_FILES, overwrite=overwrite, inputs=inputs) as folder:
            yield folder
    else:
        with tempfile.TemporaryDirectory() as name:
            yield Path(name)


def check_arguments(model: files.ModelSource, tokenizer: object, steps: int) -> None:
    if not isinstance(steps, int) or steps < 0:
        raise CompanionError(f"steps must be a whole number, 0 or more, not {steps!r}.")
    if tokenizer is None and not isinstance(model, str | Path):
        raise CompanionError("A model in memory needs its own tokenizer too: pass tokenizer=...")


def load_with_vocabulary(
    source: files.ModelSource, tokenizer: PreTrainedTokenizerFast
) -> tuple[PreTrainedModel, Vocabulary]:
    """The model, if it is of a supported kind, and the tokens that it has embeddings for.

    Only special tokens may lack an embedding, as `<image_soft_token>` does in Gemma 3 1B.
    """
    vocabulary = Vocabulary(tokenizer.backend_tokenizer)  # It may refuse, so it comes first.
    model = files.load_model(source)
    check_supported(model)
    if not (beyond := range(row_count(model), len(vocabulary))):
        return model, vocabulary
    in_use = {getattr(tokenizer, role) for role in SPECIAL_IDS}
    added = tokenizer.added_tokens_decoder
    special = {i for i, token in added.items() if token.special or is_placeholder(token.content)}
    if not set(beyond) <= special - in_use:
        raise CompanionError(
            f"The tokenizer has {len(vocabulary):,} tokens, but the model has only "
            f"{row_count(model):,} embeddings. Use the model's own tokenizer, or give the extra "
            "tokens embeddings with companion.add_tokens."
        )
    return model, Vocabulary(tokenizer.backend_tokenizer, without=beyond)


def start_id(tokenizer: PreTrainedTokenizerFast, vocabulary: Vocabulary) -> int:
    """The token that the model saw before a document."""
    ids = tokenizer.bos_token_id, tokenizer.eos_token_id, *vocabulary.spell(b"\n")
    return next(token_id for token_id in ids if token_id is not None)


def save(model: PreTrainedModel, new_ids: list[int], folder: Path) -> None:
    files.save_model(model, folder)
    (folder / "new_token_ids.json").write_text(json.dumps(new_ids), encoding="utf-8")


def result(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    new_ids: list[int],
    changes: list[Change],
    corpus: Corpus,
    out: str | Path | None,
) -> Adapted:
    path = None if out is None else Path(out)
    tokenizer.name_or_path = "" if path is None else str(user_path(path).resolve())
    on_corpus, on_english = changes
    return Adapted(model, tokenizer, new_ids, on_corpus, on_english, tuple(corpus.notes), path)
