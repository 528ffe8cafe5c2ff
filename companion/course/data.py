"""Each lesson's data in one shape, whether it is the default, a learner's file or a hub data set.

A `source` is the name of a built-in data set or anything that `companion.corpus.Corpus` reads.
`encoding` is for a file in a legacy encoding. Each loader prints what it read and what it left
out.
"""

import atexit
import json
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import pyarrow.parquet

from companion.corpus import Conversation, Corpus, Message, Row, Source, find_column
from companion.corpus.fields import Choices
from companion.corpus.names import COLUMN_OPTION, PASSAGE, PROMPT
from companion.corpus.speakers import tagged_turns
from companion.corpus.turns import text_of
from companion.course.downloads import portuguese, reviews
from companion.course.downloads.fetch import data_file
from companion.course.paths import DATA
from companion.errors import CompanionError, printable

T = TypeVar("T")

_DOWNLOADED = {"pubmedqa": "pubmedqa.jsonl", "boolq": "boolq.jsonl", "mts-dialog": "mts-dialog.csv"}
_GENERATED = ("booking-dialogues", "booking-records", "booking-requests")
_BUILT_IN = (*_DOWNLOADED, *_GENERATED, *reviews.ANSWERS, *portuguese.DOMAINS, "portuguese")
_ANSWER_COLUMNS = ("final_decision", "answer", "label")


def texts(
    source: Source, limit: int, column: str | None = None, encoding: str | None = None
) -> list[str]:
    """Up to `limit` distinct documents. `column` holds the text."""
    reader = _Reader(source, encoding)
    found = (reader.valid_utf8(text) for text in reader.corpus.texts(column))
    kept = reader.distinct((t if t.strip() else None for t in found), limit, "only spaces")
    reader.report()
    return kept


def conversations(
    source: Source,
    limit: int,
    column: str | None = None,
    encoding: str | None = None,
    *,
    keep_system: bool = False,
) -> list[list[Message]]:
    """Up to `limit` distinct conversations with a reply. `column` holds the turns, or the answer.

    Each message has a `role` (system, user, assistant or tool), a `text` and a `speaker`. A system
    prompt that every conversation shares is left out, unless `keep_system` is true.
    """
    reader = _Reader(source, encoding)

    def usable(conversation: Conversation) -> tuple[Message, ...] | None:
        if any(message.weight == 0 for message in conversation.messages):
            # These lessons train on every turn, so such a reply cannot be kept as context.
            reader.corpus.note("skipped the conversations that have a reply of weight 0")
            return None
        return conversation.messages if _exchange(conversation) else None

    found = map(usable, reader.conversations(column))
    distinct = reader.distinct(found, limit, "without a reply")
    kept = list(map(list, distinct)) if keep_system else reader.without_shared_system(distinct)
    reader.report()
    return kept


def pairs(
    source: Source, limit: int, column: str | None = None, encoding: str | None = None
) -> list[dict[str, str]]:
    """Up to `limit` examples of a `prompt` and an `answer`, with no prompt twice.

    A conversation gives the user's first request and the assistant's reply to it. `column` holds
    the turns, or the answer.
    """
    reader = _Reader(source, encoding)

    def exchange(conversation: Conversation) -> tuple[list[Message], list[Message]] | None:
        found = _exchange(conversation)
        if found and sum(map(len, found)) < sum(bool(m.text) for m in conversation.messages):
            reader.corpus.note("used only the first request and its reply of longer conversations")
        return found

    found = map(exchange, reader.conversations(column))
    reason = "without a prompt or an answer"
    kept = reader.distinct(found, limit, reason, key=lambda pair: _joined(pair[0]))
    prompts = reader.without_shared_system([prompt for prompt, _ in kept])
    reader.report()
    return [
        {"prompt": _joined(prompt), "answer": _joined(answer)}
        for prompt, (_, answer) in zip(prompts, kept, strict=True)
    ]


def questions(
    source: Source, limit: int, column: str | None = None, encoding: str | None = None
) -> list[dict[str, str]]:
    """Up to `limit` examples of a `question`, a `passage` and a short lower-case `answer`.

    `column` holds the passage.
    """
    reader = _Reader(source, encoding, as_questions=True)
    passage = [column] if column and not reader.built_in else PASSAGE

    def get(row: Row, names: Sequence[str]) -> str:
        if (key := find_column(row, names)) is None:
            advice = f" Name the passage's with {COLUMN_OPTION}." if names is passage else ""
            raise CompanionError(
                f"needs one of the columns {list(names)}, but has {list(row)}.{advice}"
            )
        value = row[key]
        if isinstance(value, Mapping) and (inner := find_column(value, PASSAGE)):
            value = value[inner]  # The hub's PubMedQA keeps its paragraphs beside their headings.
        return reader.valid_utf8(text_of(value, Choices())).replace("\r\n", "\n").strip()

    def question(row: Row) -> dict[str, str] | None:
        verdict = get(row, _ANSWER_COLUMNS).lower() if find_column(row, _ANSWER_COLUMNS) else ""
        example = {
            "question": get(row, PROMPT),
            "passage": re.sub(r"Context \(\d+\): ", "", get(row, passage)).replace("\n", " "),
            "answer": {"true": "yes", "false": "no"}.get(verdict, verdict),
        }
        return example if verdict else None

    def found() -> Iterator[dict[str, str] | None]:
        for place, row in reader.corpus.rows([*PROMPT, *passage]):
            with place.refusing():
                yield question(row)

    kept = reader.distinct(found(), limit, f"without an answer in one of {list(_ANSWER_COLUMNS)}")
    reader.report()
    return kept


def texts_file(
    source: Source, limit: int, column: str | None = None, encoding: str | None = None
) -> str:
    """The path of a Parquet file of `texts`, in the column `text`."""
    return parquet_file([{"text": text} for text in texts(source, limit, column, encoding)])


def pairs_file(
    source: Source, limit: int, column: str | None = None, encoding: str | None = None
) -> str:
    """The path of a Parquet file of `pairs`, in the columns `prompt` and `answer`."""
    return parquet_file(pairs(source, limit, column, encoding))


def questions_file(
    source: Source, limit: int, column: str | None = None, encoding: str | None = None
) -> str:
    """The path of a Parquet file of `questions`."""
    return parquet_file(questions(source, limit, column, encoding))


def conversations_file(
    source: Source,
    limit: int,
    column: str | None = None,
    encoding: str | None = None,
    *,
    keep_system: bool = False,
) -> str:
    """The path of a Parquet file of `conversations`, in the column `messages`.

    Each message has a `role`, a `content` and a `speaker`.
    """
    found = conversations(source, limit, column, encoding, keep_system=keep_system)
    chats = ([{"role": m.role, "content": m.text, "speaker": m.speaker} for m in c] for c in found)
    return parquet_file([{"messages": messages} for messages in chats])


def parquet_file(examples: Sequence[Row]) -> str:
    """Write a file that lasts as long as this process.

    JSON would not do, because its reader turns a text such as "2024-01-05" into a date.
    """
    folder = tempfile.TemporaryDirectory(prefix="companion-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    path = Path(folder.name, "examples.parquet")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(examples)), path)
    return str(path)


class _Reader:
    """Reads a source once, and keeps a summary of what was kept and what was left out."""

    def __init__(self, source: Source, encoding: str | None, as_questions: bool = False) -> None:
        name = source if isinstance(source, str) else ""
        self.built_in = name in _BUILT_IN
        if name == "portuguese":
            source = iter(portuguese.documents())
        elif name in portuguese.DOMAINS:
            source = iter(portuguese.domain(name))
        elif name in reviews.ANSWERS:
            source = iter(reviews.as_questions() if as_questions else reviews.as_pairs(name))
        elif name == "mts-dialog":
            source = _visits()
        elif name in _DOWNLOADED:
            source = data_file(_DOWNLOADED[name])
        elif name in _GENERATED:
            source = DATA / f"{name.replace('-', '_')}.jsonl"
        self.corpus = Corpus(source, encoding=None if self.built_in else encoding)
        self._of_name = f" of {name}" if self.built_in else ""
        self._counts = ""
        self._choices = Choices()

    def valid_utf8(self, text: str) -> str:
        """Replace lone surrogates, which have no UTF-8 form and which a tokenizer refuses."""
        return self.corpus.as_utf8(text).decode()

    def conversations(self, column: str | None) -> Iterator[Conversation]:
        """The lessons use no tools, so a tool's schema and a call to it are text here."""
        self._choices.column = None if self.built_in else column
        for _, _, found in self.corpus.conversations(self._choices):
            if found.label is False:
                self.corpus.note("skipped the answers that are labelled false")
                continue
            if found.rejected is not None:
                self.corpus.note("used the chosen answer of each preference pair")
            tools = json.dumps(found.tools, ensure_ascii=False)
            schemas = [Message("system", tools, "system")] if found.tools else []
            messages = (
                m._replace(content=self.valid_utf8(m.content).replace("\r\n", "\n"))
                for m in (*schemas, *found.messages)
            )
            prompt_length = found.prompt_length and found.prompt_length + len(schemas)
            yield Conversation(tuple(messages), prompt_length)

    def distinct(
        self, examples: Iterable[T | None], limit: int, reason: str, key: Callable[[T], str] = repr
    ) -> list[T]:
        """Drop duplicates, so that no held-out example is also a training example.

        None stands for a row of the source that cannot be used, and `reason` says why.
        """
        seen: dict[str, T] = {}
        unusable = repeats = 0
        for example in examples:
            if example is None:
                unusable += 1
            elif key(example) in seen:
                repeats += 1
            elif len(seen) < limit:
                seen[key(example)] = example
            if len(seen) >= limit:
                break
        empty = self.corpus.empty_rows
        read = f"{self.corpus.rows_read + empty:,} rows"
        if len(seen) >= limit:
            read = f"the first {read}"
        skipped = f"{empty:,} empty and {unusable:,} {reason}" if unusable else f"{empty:,} empty"
        self._counts = (
            f"Read {read}{self._of_name}: kept {len(seen):,}, skipped {skipped}, "
            f"and dropped {repeats:,} as repeats."
        )
        if not seen:
            raise CompanionError(f"The data has no usable rows. {self._summary()}")
        return list(seen.values())

    def without_shared_system(self, examples: Sequence[Sequence[Message]]) -> list[list[Message]]:
        """Remove the system prompt if every example has the same one. Otherwise it stays."""
        parts = list(map(_split_system, examples))
        if parts[0][0] and len({_joined(system) for system, _ in parts}) == 1:
            self.corpus.note("left out the system prompt, which is the same in every example")
            return [rest for _, rest in parts]
        return list(map(list, examples))

    def report(self) -> None:
        print(self._summary())

    def _summary(self) -> str:
        notes = () if self.built_in else (*self.corpus.notes, *self._choices.notes())
        return printable("\n".join([self._counts, *(f"Note: {note}." for note in notes)]))


def _visits() -> Iterator[Row]:
    """MTS-Dialog. Whoever opens a visit is the user, and all who answer are the assistant."""
    for text in Corpus(data_file(_DOWNLOADED["mts-dialog"])).texts("dialogue"):
        turns = tagged_turns(text)
        roles = {turns[0].speaker: "user"}
        yield {
            "turns": [
                {"speaker": t.speaker, "role": roles.get(t.speaker, "assistant"), "text": t.content}
                for t in turns
            ]
        }


def _exchange(conversation: Conversation) -> tuple[list[Message], list[Message]] | None:
    """The user's first request with all that leads to its answer, and then that answer."""
    messages = conversation.messages
    said = [message for message in messages if message.text.strip()]
    asked = next((i for i, message in enumerate(said) if message.role == "user"), len(said))
    prompt = sum(bool(message.text.strip()) for message in messages[: conversation.prompt_length])
    later = range(max(asked, prompt), len(said))
    replies = [i for i in later if said[i].role == "assistant" and said[i].weight != 0]
    if not replies:
        return None
    reply = next((i for i in replies if not said[i].tool_calls), replies[0])
    # A greeting from the assistant is no part of the request, unless the layout says so.
    before = [m for i, m in enumerate(said[:reply]) if prompt or i >= asked or m.role == "system"]
    # All of a completion is the answer. In a longer chat, the first reply is.
    return before, [said[i] for i in replies if i == reply or (prompt and i > reply)]


def _split_system(messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    """The system messages that open a conversation, and the rest."""
    count = next((i for i, m in enumerate(messages) if m.role != "system"), len(messages))
    return list(messages[:count]), list(messages[count:])


def _joined(messages: Sequence[Message]) -> str:
    """Join messages into one text. Where both sides speak, each message starts with its speaker."""
    both_sides = len({message.role for message in messages} - {"system"}) > 1
    return "\n".join(f"{m.speaker}: {m.text}" if both_sides else m.text for m in messages)
