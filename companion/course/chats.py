"""Lesson 08's task: its conversations, and the judging of the replies that a model writes."""

import itertools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from companion.corpus import Row, Source
from companion.course import data
from companion.course.generation import chat_replies

READ_BACK = "booking-read-backs"  # what the lesson's `data` calls its default conversations
DIALOGUES = "booking-dialogues"
BOOKINGS = (READ_BACK, DIALOGUES)  # the data sets whose replies can be judged by their meaning
_NUMBERS = ["two", "three", "four", "five", "six", "seven", "eight", "nine"]
_VALUES = {
    "city": "lisbon|porto|madrid|paris|berlin|vienna|dublin|oslo|rome|prague|athens|london",
    "day": "(?:mon|tues|wednes|thurs|fri|satur|sun)day",
    "time": r"noon|\d+[ap]m",
    "guests": "|".join(_NUMBERS),
}
_QUESTIONS = {"city": "city|where", "day": "day|date", "time": "time", "guests": "how many"}
# In the order that they are read back: the word before each detail, and the question for it.
_READ_BACK = {
    "guests": ("for", "how many"),
    "city": ("in", "which city"),
    "day": ("on", "which day"),
    "time": ("at", "what time"),
}

Chat = Sequence[Row]


class Case(NamedTuple):
    """One reply for a model to write."""

    conversation: int
    history: Chat
    reference: str
    task: str  # "ask" or "confirm" in a booking, and "match" in any other data


class Reply(NamedTuple):
    text: str
    ended: bool
    right: bool


def file(source: Source, limit: int, column: str | None = None, encoding: str | None = None) -> str:
    """The path of a Parquet file of conversations, in the column `messages`."""
    if source != READ_BACK:
        return data.conversations_file(source, limit, column, encoding, keep_system=True)
    dialogues = data.conversations(DIALOGUES, limit)
    customers = ([m.text for m in messages if m.role == "user"] for messages in dialogues)
    return data.parquet_file([{"messages": _read_back(*said)} for said in customers])


def cases(conversations: Sequence[Chat], source: Source) -> list[Case]:
    """Every reply of the conversations, except a booking's goodbye, which is too easy to count."""
    found = []
    for number, messages in enumerate(conversations):
        for place, message in enumerate(messages):
            if message["role"] != "assistant":
                continue
            history = messages[:place]
            if task := _booking_task(history) if source in BOOKINGS else "match":
                found.append(Case(number, history, message["content"], task))
    return found


def is_right(case: Case, reply: str) -> bool:
    """Whether a booking's reply does its task, in any words. Other data needs an exact match.

    A question must ask only for what is missing, and a confirmation must give all four details.
    Neither may hold a detail that the customer did not give.
    """
    if case.task == "match":
        return reply.strip() == case.reference.strip()
    given, said = _given(case.history), _details(reply)
    questions = " ".join(re.findall(r"[^.!?]*\?", reply.lower()))
    asked = {name for name, words in _QUESTIONS.items() if re.search(rf"\b({words})\b", questions)}
    if case.task == "confirm":
        return said == given and not asked
    return bool(asked) and asked.isdisjoint(dict(given)) and said <= given


def replies(
    model: Any, tokenizer: Any, tests: Sequence[Case], max_new_tokens: int, shots: Chat = ()
) -> list[Reply]:
    """The model's greedy reply in each case. A reply that is cut off is not right.

    `shots` are example turns, which go after the system prompt.
    """
    prompts = []
    for case in tests:
        system = list(itertools.takewhile(lambda m: m["role"] == "system", case.history))
        prompts.append([*system, *shots, *case.history[len(system) :]])
    written = chat_replies(model, tokenizer, prompts, max_new_tokens)
    return [
        Reply(each.text, each.stopped, each.stopped and is_right(case, each.text))
        for case, each in zip(tests, written, strict=True)
    ]


def _read_back(request: str, *later: str) -> list[Row]:
    """The same customer, with an agent who repeats the booking as far as its first gap."""
    answers = {name: text for text in later for name, _ in _details(text)}
    values = dict(_details(" ".join([request, *later])))
    turns, so_far = [request], "A table"
    for name, (word, question) in _READ_BACK.items():
        if name in answers:
            turns += [f"{so_far} {word} {question}?", answers[name]]
        is_proper = name in ("city", "day")
        so_far += f" {word} {values[name].title() if is_proper else values[name]}"
    turns.append(f"{so_far} is booked.")
    roles = itertools.cycle(["user", "assistant"])
    return [{"role": next(roles), "content": text} for text in turns]


def _booking_task(history: Chat) -> str | None:
    if len(dict(_given(history))) < len(_VALUES):
        return "ask"
    return "confirm" if _details(history[-1]["content"]) else None


def _given(history: Chat) -> set[tuple[str, str]]:
    return _details(" ".join(m["content"] for m in history if m["role"] == "user"))


def _details(text: str) -> set[tuple[str, str]]:
    """Each detail that `text` names, with its value. "7:00 PM" is "7pm", and "4" is "four"."""
    text = re.sub(r"(\d+)(?::00)? ?([ap])\.?m\b", r"\1\2m", text.lower())
    text = re.sub(r"\b[2-9]\b", lambda digit: _NUMBERS[int(digit[0]) - 2], text)
    return {
        (name, value)
        for name, pattern in _VALUES.items()
        for value in re.findall(rf"\b(?:{pattern})\b", text)
    }
