"""Train a tokenizer with sentencepiece and Llama's options."""

import io
import re
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceTrainer

from companion.corpus import Corpus, Source
from companion.errors import CompanionError
from companion.folders import whole_folder
from companion.tokenizer.export import write_folder

LLAMA_OPTIONS: dict[str, Any] = {
    "model_type": "bpe",
    "byte_fallback": True,
    "split_digits": True,
    "allow_whitespace_only_pieces": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "character_coverage": 0.99995,
}


def train_tokenizer(
    source: Source,
    out: str | Path,
    *,
    vocab_size: int = 32000,
    column: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
) -> Path:
    """Train a Llama tokenizer on `source`, write it to the folder `out`, and return that path.

    `source` is a file, a folder, a glob, a hub data set (`hf:OWNER/NAME[:CONFIG[:SPLIT]]`) or an
    iterable of strings or mappings. The whole corpus is held in memory.
    """
    corpus = Corpus(source, encoding=encoding)
    with whole_folder(out, overwrite=overwrite, inputs=corpus.files) as folder:
        lines = [line for text in corpus.texts(column) for line in text.split("\n") if line]
        if not lines:
            raise CompanionError("The corpus holds no text, so there is nothing to train on.")
        write_folder(_train(lines, vocab_size), folder)
    return Path(out)


def _train(lines: list[str], vocab_size: int) -> bytes:
    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=vocab_size,
            max_sentence_length=2**30,  # by default, lines over 4,192 bytes are skipped
            minloglevel=2,
            **LLAMA_OPTIONS,
        )
    except (RuntimeError, ValueError) as error:
        raise CompanionError(_explain(str(error), vocab_size)) from None
    return model.getvalue()


def _explain(message: str, vocab_size: int) -> str:
    if most := re.search(r"too high.*<= (\d+)", message):
        return (
            f"This corpus is too small for {vocab_size:,} pieces. "
            f"Ask for at most {most[1]}, or bring more text."
        )
    if least := re.search(r"required_chars\. \d+ vs (\d+)", message):
        return (
            f"{vocab_size:,} pieces cannot hold the special tokens, the 256 bytes and this "
            f"corpus's characters. Ask for at least {least[1]}."
        )
    return f"sentencepiece could not train {vocab_size:,} pieces: {message}"
