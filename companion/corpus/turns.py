"""Read the turns in one field: a list of messages, such a list written out, or tagged text."""

import ast
import itertools
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from companion.corpus.names import PASSAGE, Note, filled_columns, find_column, is_blank
from companion.corpus.speakers import tagged_turns
from companion.errors import CompanionError

_SPEAKER = ("speaker", "role", "from")
_CONTENT = ("text", "content", "value", "utterance", "parts")
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CALLS = ("tool_calls", "function_call")
_WRITTEN_LIST = re.compile(r"""\s*\[[\s\[{]*(["']|\]\s*$)""")


class Turn(NamedTuple):
    speaker: str
    text: str
    calls_a_tool: bool = False
    role: str = ""  # where the data gives one beside the speaker's name


def read_turns(value: Any, note: Note) -> list[Turn]:
    """An error's message is the end of a sentence that starts with the row."""
    value = parsed(value)
    if is_blank(value):
        return []
    if isinstance(value, str) and (tagged := tagged_turns(value.replace("\r\n", "\n"))):
        return [Turn(*turn) for turn in tagged]
    if not isinstance(value, list):
        raise CompanionError(
            "is not a dialogue: it needs a list of turns, or lines such as 'Speaker: text'."
        )
    if all(isinstance(turn, str) for turn in value):
        if len(tagged := tagged_turns("\n".join(value))) == len(value):
            return [Turn(*turn) for turn in tagged]
        return list(map(Turn, itertools.cycle("AB"), value))
    return [_turn(turn, note) for turn in value]


def holds_messages(value: Any) -> bool:
    """Whether `value` is a list of turns with speakers, or such a list written out in a cell."""
    try:
        value = parsed(value)
    except CompanionError:
        return any(re.search(rf"""["']{key}["']:""", value) for key in _SPEAKER)
    return isinstance(value, list) and bool(value) and _is_turn(value[0])


def plain_text(value: Any) -> str:
    """A field as text. A list of passages is joined, and other structures are written as JSON."""
    value = as_list(value)
    if isinstance(value, Mapping) and (key := find_column(value, PASSAGE)):  # the hub's PubMedQA
        return plain_text(value[key])
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return " ".join(value)
    if isinstance(value, list | Mapping):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value if isinstance(value, str) else "" if is_blank(value) else str(value)


def parsed(value: Any) -> Any:
    """A cell of a table holds a list as JSON or, from pandas, as Python would print it."""
    if isinstance(value, str) and _WRITTEN_LIST.match(value):
        try:
            with suppress(json.JSONDecodeError):
                return json.loads(value)
            # numpy puts no comma between the items. Inside a string, a line end is escaped.
            return ast.literal_eval(value.strip().replace("}\n {", "}, {"))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise CompanionError(
                "has turns that are not valid JSON. Save the data as JSON Lines."
            ) from None
    if _is_turn(value) and all(isinstance(as_list(field), list) for field in value.values()):
        # Older versions of `datasets` store a list of mappings as a mapping of lists.
        return [dict(zip(value, turn, strict=True)) for turn in zip(*value.values(), strict=False)]
    return [value] if _is_turn(value) else as_list(value)


def as_list(value: Any) -> Any:
    """pandas hands a list over as a numpy array. Anything that is no sequence stays as it is."""
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _is_turn(turn: Any) -> bool:
    return isinstance(turn, Mapping) and all(
        find_column(turn, names) for names in (_SPEAKER, _CONTENT + _CALLS)
    )


def _turn(turn: Any, note: Note) -> Turn:
    if not _is_turn(turn) or not (speakers := filled_columns(turn, _SPEAKER)):
        found = list(turn) if isinstance(turn, Mapping) else repr(turn)[:60]
        raise CompanionError(
            f"has a turn, {found}, that lacks one of {list(_SPEAKER)} or one of {list(_CONTENT)}."
        )
    speaker, *others = (str(turn[key]).strip() for key in speakers)
    role = others[0] if others else speaker  # a turn may have both a speaker's name and a role
    parts = [part for key in filled_columns(turn, _CONTENT)[:1] for part in _parts(turn[key])]
    calls = [part for part in parts if _is_part(part, "tool_use", "functionCall")]
    if parts and all(_is_part(part, "tool_result", "functionResponse") for part in parts):
        speaker = role = "tool"  # some services put a tool's result in a message from the user
    said = "".join(_part_text(part, note) for part in parts if part not in calls)
    calls += [call for key in filled_columns(turn, _CALLS) for call in _parts(turn[key])]
    reasoning = [turn[key] for key in filled_columns(turn, _REASONING)]
    text = "\n".join(filter(None, map(plain_text, [*reasoning, said, *calls])))
    return Turn(speaker, text, bool(calls) or speaker == "function_call", role)


def _parts(content: Any) -> list[Any]:
    return parts if isinstance(parts := as_list(content), list) else [content]


def _is_part(part: Any, kind: str, key: str) -> bool:
    """Anthropic's format gives a part's kind as its type, and Gemini's as its one key."""
    return isinstance(part, Mapping) and (part.get("type") == kind or bool(part.get(key)))


def _part_text(part: Any, note: Note) -> str:
    if not isinstance(part, Mapping):
        return plain_text(part)
    if keys := [key for key in ("text", "content", "thinking") if part.get(key) is not None]:
        return "".join(_part_text(inner, note) for inner in _parts(part[keys[0]]))
    if "type" not in part:  # a tool's result
        return plain_text(part)
    note(f"left out the parts of messages that are not text, such as {part['type']!r}")
    return ""
