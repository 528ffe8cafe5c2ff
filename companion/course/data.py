"""Each lesson's data in one shape, whether it is the default, a learner's file or a hub data set.

A `source` is the name of a built-in data set or anything that `companion.corpus.Corpus` reads.
"""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from companion.corpus import Corpus, Row, Source, find_column
from companion.course import portuguese
from companion.course.downloads import data_file
from companion.course.paths import DATA
from companion.errors import CompanionError

T = TypeVar("T")
Turn = tuple[str, str]  # speaker, text

_DOWNLOADED = {"pubmedqa": "pubmedqa.jsonl", "boolq": "boolq.jsonl", "mts-dialog": "mts-dialog.csv"}
_GENERATED = ("booking-dialogues", "booking-records", "booking-requests")

_DIALOGUE = ("turns", "messages", "conversations", "dialogue", "dialog", "conversation", "text")
_PROMPT = ("prompt", "instruction", "question", "input")
_ANSWER = ("answer", "completion", "response", "output", "long_answer")
_PASSAGE = ("passage", "context", "contexts")
_VERDICT = ("final_decision", "answer", "label")
_SPEAKER_LINE = re.compile(r"^[ \t]*(\w[\w ]{0,20}):(?=\s)", re.MULTILINE)


def texts(source: Source, limit: int, column: str | None = None) -> list[str]:
    """Up to `limit` distinct documents."""
    if source == "portuguese":
        return _distinct(portuguese.documents(), limit)
    return _distinct(filter(str.strip, _corpus(source).texts(column)), limit)


def dialogues(source: Source, limit: int) -> list[list[Turn]]:
    """Up to `limit` distinct dialogues of two turns or more, without any system prompt."""
    found = _convert(source, _DIALOGUE, _turns)
    return _distinct((turns for turns in found if len(turns) > 1), limit)


def pairs(source: Source, limit: int) -> list[dict[str, str]]:
    """Up to `limit` rows of `prompt` and `answer`. A dialogue gives its first exchange."""
    return _distinct(_convert(source, _PROMPT + _DIALOGUE, _pair), limit, lambda row: row["prompt"])


def questions(source: Source, limit: int) -> list[dict[str, str]]:
    """Up to `limit` labelled rows of `question`, `passage` and a short lower-case `answer`."""
    found = _convert(source, _PROMPT, _question)
    return _distinct((row for row in found if row["answer"]), limit)


def records() -> list[Row]:
    """The generated booking sentences, each with its five fields."""
    return list(_corpus("booking-records").rows())


def split(rows: Sequence[T], held_out: int) -> tuple[list[T], list[T]]:
    """The rows to train on, and the last `held_out` rows to test on."""
    if not 0 < held_out <= len(rows) // 2:
        raise CompanionError(
            f"Cannot hold out {held_out} of {len(rows)} distinct rows: hold out at least one and "
            "at most half. Lower held_out, bring more data, or raise max_length if rows were "
            "left out for their length."
        )
    return list(rows[:-held_out]), list(rows[-held_out:])


def _corpus(source: Source) -> Corpus:
    if isinstance(source, str) and source in _DOWNLOADED:
        return Corpus(data_file(_DOWNLOADED[source]))
    if source in _GENERATED:
        return Corpus(DATA / f"{str(source).replace('-', '_')}.jsonl")
    return Corpus(source)


def _convert(source: Source, names: Sequence[str], convert: Callable[[Row], T]) -> Iterator[T]:
    for number, row in enumerate(_corpus(source).rows(names), 1):
        try:
            yield convert(row)
        except CompanionError as error:
            where = source if isinstance(source, str | Path) else "the data"
            raise CompanionError(f"Row {number} of {where} {error}") from None


def _distinct(rows: Iterable[T], limit: int, key: Callable[[T], str] = repr) -> list[T]:
    """Repeats are left out, so that no held-out row is also a training row."""
    seen: dict[str, T] = {}
    fresh = (row for row in rows if key(row) not in seen)
    for row in itertools.islice(fresh, limit):
        seen[key(row)] = row
    if not seen:
        raise CompanionError("The data has no usable rows.")
    return list(seen.values())


def _get(row: Any, names: Sequence[str]) -> Any:
    column = find_column(row, names) if isinstance(row, dict) else None
    if column is None:
        found = list(row) if isinstance(row, dict) else repr(row)[:60]
        raise CompanionError(f"needs one of the columns {list(names)}, but has {found}.")
    return row[column]


def _text(value: Any) -> str:
    """Lists and the hub's nested PubMedQA context become one string."""
    if isinstance(value, dict):
        return _text(_get(value, _PASSAGE))
    if isinstance(value, list):
        return " ".join(map(_text, value))
    return "" if value is None else str(value).replace("\r\n", "\n").strip()


def _turns(row: Row) -> list[Turn]:
    value = _get(row, _DIALOGUE) or []
    if isinstance(value, str) and value.lstrip().startswith("[{"):  # a list in a CSV cell
        try:
            value = json.loads(value)
        except json.JSONDecodeError as error:
            raise CompanionError(f"has turns that are not valid JSON: {error.msg}.") from None
    if isinstance(value, str):
        _, *parts = _SPEAKER_LINE.split(value)
        turns = list(zip(parts[::2], parts[1::2], strict=True))
        if len(turns) < 2:
            raise CompanionError("is not a dialogue: it needs lines such as 'Speaker: text'.")
    elif isinstance(value, list) and all(isinstance(turn, str) for turn in value):
        turns = list(zip(itertools.cycle(["A", "B"]), value, strict=False))
    else:
        who, what = ("speaker", "role", "from"), ("text", "content", "value", "utterance")
        turns = [
            (_get(t, who), _get(t, what)) for t in (value if isinstance(value, list) else [row])
        ]
    # An opening "system" turn is an instruction; later on, it is the name of a speaker.
    if turns and _text(turns[0][0]).lower() == "system":
        turns = turns[1:]
    return [(_text(speaker), _text(text)) for speaker, text in turns]


def _pair(row: Row) -> dict[str, str]:
    if not find_column(row, _PROMPT) and find_column(row, _DIALOGUE[:-1]):
        prompt, answer = [*(text for _, text in _turns(row)), "", ""][:2]
    else:
        prompt, answer = _text(_get(row, _PROMPT)), _text(_get(row, _ANSWER))
        if find_column(row, ["instruction"]) and find_column(row, ["input"]):  # Alpaca's layout
            prompt = f"{prompt}\n{_text(_get(row, ['input']))}".strip()
    if not prompt or not answer:
        raise CompanionError("has an empty prompt or answer. Fill it in, or remove the row.")
    return {"prompt": prompt, "answer": answer}


def _question(row: Row) -> dict[str, str]:
    column = find_column(row, _VERDICT)
    verdict = _text(row[column]).lower() if column else ""
    return {
        "question": _text(_get(row, _PROMPT)),
        "passage": re.sub(r"Context \(\d+\): ", "", _text(_get(row, _PASSAGE))).replace("\n", " "),
        "answer": {"true": "yes", "false": "no"}.get(verdict, verdict),
    }
