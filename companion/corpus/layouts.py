"""Find the conversation in a row: in one column of turns, or in a prompt and its answer.

An error's message here is the end of a sentence that starts with the row.
"""

import itertools
from typing import Any, NamedTuple

from companion.corpus.conversations import Conversation, Message
from companion.corpus.names import (
    ANSWER,
    CHAT,
    COLUMN_OPTION,
    PASSAGE,
    PROMPT,
    Note,
    Row,
    filled_columns,
    find_column,
    fold,
)
from companion.corpus.speakers import roles, tagged_turns
from companion.corpus.turns import Turn, as_list, holds_messages, parsed, plain_text, read_turns
from companion.errors import CompanionError

_SYSTEM = ("system", "system_prompt", "system_message", "tools")
# The parts of a prompt, in the order in which they are joined.
_REQUEST = (*PROMPT[:-1], *PASSAGE, "input", "choices", "options")


class _Layout(NamedTuple):
    last: str  # the column of the answer, or else of all the turns
    is_pair: bool


def read_conversation(
    row: Row, column: str | None, note: Note, *, prefer_pair: bool = False
) -> Conversation:
    """The conversation in `row`. `column` names the column of its turns, or of a prompt's answer.

    Where a row has both turns and a prompt with an answer, `prefer_pair` takes the second.
    """
    last, is_pair = _named_layout(row, column) if column else _evident_layout(row, prefer_pair)
    used = filled_columns(row, _SYSTEM)
    turns = [Turn("system", plain_text(row[key])) for key in used]
    if is_pair:
        history = filled_columns(row, ["history"])
        request = [key for key in filled_columns(row, _REQUEST) if key != last]
        turns += [turn for key in history for turn in _history(row[key], note)]
        turns += _request(row, request, note)
        used += history + request
    prompt_length = len(turns) if is_pair else 0
    turns += _answer(row, last, note) if is_pair else read_turns(row[last], note)
    if unused := [key for key in filled_columns(row, row) if key not in (*used, last)]:
        note(f"read conversations from {[*used, last]}, and not from {unused}")
    messages = (
        Message(role, turn.text.replace("\r\n", "\n"), turn.speaker, turn.calls_a_tool)
        for role, turn in zip(_roles(turns, note), turns, strict=True)
    )
    return Conversation(tuple(messages), prompt_length)


def has_prompt(row: Row) -> bool:
    return bool(find_column(row, (*PROMPT, "context")))


def _named_layout(row: Row, column: str) -> _Layout:
    if not (key := find_column(row, [column])):
        raise CompanionError(f"has no column {column!r}. Its columns are {list(row)}.")
    is_whole = fold(key) in CHAT or (
        holds_messages(row[key]) and "user" in _roles(read_turns(row[key], len), len)
    )
    if not is_whole and has_prompt({k: v for k, v in row.items() if k != key}):
        return _Layout(key, is_pair=True)
    if (
        isinstance(row[key], str)
        and row[key].strip()
        and fold(key) not in (*CHAT, "text")
        and not (is_whole or tagged_turns(row[key]))
    ):
        raise CompanionError(
            f"has no dialogue in {key!r}. If that is the answer, rename the prompt's column to one "
            f"of {list(PROMPT)}."
        )
    return _Layout(key, is_pair=False)


def _evident_layout(row: Row, prefer_pair: bool) -> _Layout:
    chats = sorted(filled_columns(row, CHAT), key=lambda key: str(row[key]).isdigit())
    answers = filled_columns(row, ANSWER[:-1]) or filled_columns(row, ANSWER)
    if has_prompt(row) and answers and (prefer_pair or not chats):
        candidates = list({repr(row[key]): key for key in reversed(answers)}.values())[::-1]
    elif chats:
        return _Layout(chats[0], is_pair=False)
    else:
        candidates = [key for key in row if fold(key) not in _REQUEST and holds_messages(row[key])]
    if len(candidates) > 1:
        raise CompanionError(f"has several answers. Name one of {candidates} with {COLUMN_OPTION}.")
    if candidates:
        key = candidates[0]
        return (
            _Layout(key, is_pair=True)
            if key in answers and has_prompt(row)
            else _named_layout(row, key)
        )
    if has_prompt(row) and (blank_answer := find_column(row, ANSWER)):
        return _Layout(blank_answer, is_pair=True)
    if tagged_or_blank := find_column(row, (*CHAT, "text")):
        return _Layout(tagged_or_blank, is_pair=False)
    raise CompanionError(
        f"needs turns in one of the columns {list(CHAT)}, or a prompt in one of {list(PROMPT)} and "
        f"its answer in one of {list(ANSWER)}, but has {list(row)}. Rename yours, or name the "
        f"column of the turns or of the answer with {COLUMN_OPTION}."
    )


def _roles(turns: list[Turn], note: Note) -> list[str]:
    return roles([turn.role or turn.speaker for turn in turns], note)


def _request(row: Row, columns: list[str], note: Note) -> list[Turn]:
    """Alpaca's input and Dolly's context follow the instruction, unless a `prompt` has them."""
    if any(holds_messages(row[key]) for key in columns):
        return [turn for key in columns for turn in _side(row[key], "user", note)]
    prompt = "".join(plain_text(row[key]) for key in columns if fold(key) == "prompt")
    texts = dict.fromkeys(plain_text(row[key]) for key in columns)
    return [Turn("user", "\n".join(text for text in texts if text == prompt or text not in prompt))]


def _answer(row: Row, column: str, note: Note) -> list[Turn]:
    answer = as_list(row[column])
    if isinstance(answer, str) and not any(
        holds_messages(row[k]) for k in filled_columns(row, PROMPT)
    ):
        return [Turn("assistant", answer)]  # even if what it was asked to write is a chat as JSON
    if isinstance(answer, list | dict) and not holds_messages(answer):
        note(f"the answers in {column!r} are lists or mappings, and each was joined into one text")
    return _side(answer, "assistant", note)


def _side(value: Any, role: str, note: Note) -> list[Turn]:
    """TRL's prompt and completion are each a string, or a list of messages."""
    return read_turns(value, note) if holds_messages(value) else [Turn(role, plain_text(value))]


def _history(value: Any, note: Note) -> list[Turn]:
    """Earlier turns: a list of messages, or of pairs of a request and its answer."""
    pairs = parsed(value)
    if isinstance(pairs, list) and all(isinstance(as_list(pair), list) for pair in pairs):
        said = (plain_text(text) for pair in pairs for text in pair)
        return list(map(Turn, itertools.cycle(["user", "assistant"]), said))
    return _side(value, "user", note)
