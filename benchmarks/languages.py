"""The vocabulary benchmark's text, from the `corpora` folder of conda-forge's nltk_data."""

import re
from collections.abc import Sequence
from pathlib import Path

from companion.corpus import Corpus
from companion.course import data
from companion.embeddings.passages import sample_passages

_HELD_OUT_BOOKS = ("marm05", "marm08", "marm10")  # Brás Cubas, Dom Casmurro, Memorial de Aires


def split(corpora: Path, language: str) -> tuple[list[str], list[str]]:
    """Rows to learn from, and rows of whole books or whole days of debate that are held out."""
    if language != "portuguese":
        *days, last_day = sorted((corpora / "europarl_raw" / language).glob("ep-*"))
        return _lines(days), _lines([last_day])
    books = sorted((corpora / "machado").glob("*/*.txt"))
    held_out = [book for book in books if book.stem in _HELD_OUT_BOOKS]
    others = [book for book in books if book not in held_out]
    return _paragraphs(others, "cp1252"), _paragraphs(held_out, "cp1252")


def other_domain(corpora: Path, language: str) -> list[str]:
    """Text of another kind than the corpus, or none if we have none in this language.

    Machado de Assis wrote fiction before 1908, so the Portuguese is modern news and academic prose.
    The German is reviews and news, from the Universal Dependency Treebank (McDonald et al., 2013).
    """
    if language == "german":
        file = corpora / "universal_treebanks_v20/std/de/de-universal-test.conll"
        sentences = file.read_text(encoding="utf-8").strip().split("\n\n")
        return [" ".join(line.split("\t")[1] for line in s.split("\n")) for s in sentences]
    return data.texts("portuguese", 10_000) if language == "portuguese" else []


def english() -> list[str]:
    """Wikipedia passages."""
    return data.texts("boolq", 2000, "passage")


def passages(rows: Sequence[str], kilobytes: int) -> list[str]:
    """Random passages that hold at least this many kilobytes."""
    chosen, size = [], 0
    for passage in sample_passages(Corpus(iter(rows)), None, seed=0):
        if size < 1000 * kilobytes:
            chosen.append(passage)
            size += len(passage.encode())
    return chosen


def _lines(files: Sequence[Path]) -> list[str]:
    lines = (line for file in files for line in file.read_text(encoding="utf-8").split("\n"))
    return [line.strip() for line in lines if line.strip()]


def _paragraphs(files: Sequence[Path], encoding: str) -> list[str]:
    """The books are hard-wrapped, so the lines of each paragraph are joined."""
    blocks = (b for f in files for b in re.split(r"\n\s*\n", f.read_text(encoding, "replace")))
    return [" ".join(block.split()) for block in blocks if block.strip()]
