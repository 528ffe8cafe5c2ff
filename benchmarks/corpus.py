"""Build the tokenizer benchmark's text from the `corpora` folder of conda-forge's nltk_data."""

import itertools
import json
import random
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet

# Folder, files and encoding: Portuguese novels, Europarl in 11 languages, English books and news.
SOURCES = [
    ("machado", "*/*.txt", "cp1252"),
    ("europarl_raw", "*/ep-*", "utf-8"),
    ("gutenberg", "*.txt", "latin-1"),
    ("reuters", "t*/*", "latin-1"),
]
_LINES_WITH_A_NEW_WORD = 0.08
_LINES_PER_DOCUMENT, _DOCUMENTS_PER_ROW_GROUP = 40, 1000


def real_lines(corpora: Path) -> Iterator[str]:
    for folder, pattern, encoding in SOURCES:
        for path in sorted((corpora / folder).glob(pattern)):
            text = path.read_text(encoding=encoding, errors="replace")
            yield from (line for line in text.split("\n") if line.strip())


def write(corpora: Path, target: Path, copies: int) -> list[str]:
    """The real text, then further copies in which some lines gain a word that is new.

    Plain repetition would add no distinct words, which would flatter a method that counts them.
    A new word is the start of one long word of the line and the end of another, plus a letter.
    Every hundredth line is held out, and returned.
    """
    rng = random.Random(0)
    lines = list(real_lines(corpora))
    if not lines:
        raise SystemExit(f"{corpora} holds none of {[source[0] for source in SOURCES]}.")
    held_out = lines[::100]
    del lines[::100]
    with target.open("w", encoding="utf-8", newline="\n") as file:
        for copy in range(copies):
            for line in lines:
                if copy and rng.random() < _LINES_WITH_A_NEW_WORD:
                    line += _new_word(line, rng)
                file.write(line + "\n")
    return held_out


def write_documents(text: Path) -> None:
    """The same lines beside `text`, as JSON Lines and as Parquet, with a document in each row."""
    schema = pyarrow.schema({"id": pyarrow.int64(), "text": pyarrow.string()})
    with (
        text.open(encoding="utf-8", newline="\n") as lines,
        text.with_suffix(".jsonl").open("w", encoding="utf-8") as jsonl,
        pyarrow.parquet.ParquetWriter(text.with_suffix(".parquet"), schema) as parquet,
    ):
        documents = iter(lambda: "".join(itertools.islice(lines, _LINES_PER_DOCUMENT)), "")
        rows = ({"id": number, "text": each[:-1]} for number, each in enumerate(documents))
        while group := list(itertools.islice(rows, _DOCUMENTS_PER_ROW_GROUP)):
            jsonl.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in group)
            parquet.write_table(pyarrow.Table.from_pylist(group, schema))


def _new_word(line: str, rng: random.Random) -> str:
    words = [word for word in line.split() if len(word) > 4 and word.isalpha()]
    if not words:
        return ""
    first, second = rng.choices(words, k=2)
    return f" {first[: rng.randint(2, 5)]}{rng.choice(second)}{second[-rng.randint(2, 5) :]}"
