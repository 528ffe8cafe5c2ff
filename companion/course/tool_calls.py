"""The task of lessons 00 and 12: given a tool's signature and a request, write the call."""

import ast
import functools
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import Any

from companion.corpus import Row, Source
from companion.course import data
from companion.course.downloads import bfcl
from companion.course.downloads.bfcl import ordinary_questions as ordinary_questions
from companion.course.generation import chat_replies
from companion.errors import CompanionError

NAME = "tool-calls"  # what a lesson's `data` calls the built-in examples
_INSTRUCTION = (
    "Write the Python call that answers the request. Use keyword arguments, and only values from "
    "the request."
)


def files(
    source: Source,
    limit: int,
    held_out: int,
    column: str | None = None,
    encoding: str | None = None,
) -> dict[str, str]:
    """The paths of a `train` and a `test` file, each with a `prompt` and a `completion`.

    The built-in examples are split by tool. A learner's are split by prompt, and at most half of
    them are held out.
    """
    if isinstance(source, str) and source == NAME:
        # A checksum decides a tool's side, so that a lower limit cannot move it to the other.
        ordered = sorted(bfcl.examples()[:limit], key=lambda e: zlib.crc32(e["tool"].encode()))
        groups = [example["tool"] for example in ordered]
        rows = [_example(e["request"], e["call"], system=e["signature"]) for e in ordered]
    else:
        pairs = data.pairs(source, limit, column, encoding)[::-1]
        groups = [pair["prompt"] for pair in pairs]
        rows = [_example(pair["prompt"], pair["answer"]) for pair in pairs]
    count = min(held_out, len(rows) // 2)
    tested = set(groups[:count])
    train = [row for row, group in zip(rows, groups, strict=True) if group not in tested]
    if count < 1 or not train:
        raise CompanionError(
            f"Cannot hold out {held_out} of {len(rows)} examples. There must be at least one to "
            "test on, and one to train on."
        )
    return {"train": data.parquet_file(train), "test": data.parquet_file(rows[:count])}


def _example(request: str, answer: str, system: str = "") -> Row:
    prompt = [{"role": "system", "content": system}] if system else []
    prompt.append({"role": "user", "content": request})
    return {"prompt": prompt, "completion": [{"role": "assistant", "content": answer}]}


def instructed(prompts: Sequence[Sequence[Row]], train: Iterable[Row], shots: int) -> list[Any]:
    """The prompts as they suit an untuned model: after an instruction and `shots` solved examples.

    Of the five forms that were tried on training examples, this one got the most right by far.
    """

    def asked(prompt: Sequence[Row]) -> Row:
        texts = [message["content"] for message in prompt]
        text = "Function: {}\nRequest: {}".format(*texts) if len(texts) == 2 else texts[0]
        return {"role": "user", "content": text}

    def rank(example: Row) -> tuple[bool, int]:
        """Short examples that have an optional parameter come first."""
        text = "".join(m["content"] for m in example["prompt"] + example["completion"])
        return "= None" not in text, len(text)

    has_tools = len(prompts[0]) == 2
    opening: list[Row] = [{"role": "system", "content": _INSTRUCTION}] if has_tools else []
    for example in (sorted(train, key=rank) if has_tools else list(train))[:shots]:
        opening += [asked(example["prompt"]), *example["completion"]]
    return [[*opening, asked(prompt)] for prompt in prompts]


def parse_call(text: str) -> tuple[str, dict[str, Any]] | None:
    """The name and the keyword arguments of a call, or None if `text` is not one. Nothing runs."""
    try:
        call = ast.parse(text.strip(), mode="eval").body
        if not isinstance(call, ast.Call) or call.args:
            return None
        arguments = {each.arg: ast.literal_eval(each.value) for each in call.keywords if each.arg}
    except (SyntaxError, ValueError, TypeError):
        return None
    return (ast.unparse(call.func), arguments) if len(arguments) == len(call.keywords) else None


def is_right(reply: str, reference: str) -> bool:
    """Whether BFCL accepts every argument of the reply. A learner's data needs an exact match."""
    if not (example := _by_call().get(reference)):
        return reply.strip() == reference.strip()
    if not (call := parse_call(reply)) or call[0] != example["tool"]:
        return False
    arguments, accepted = call[1], example["accepted"]
    if any(value == bfcl.LEFT_OUT for value in arguments.values()):
        return False
    return all(
        _plain(arguments.get(name, bfcl.LEFT_OUT)) in map(_plain, accepted.get(name, []))
        for name in arguments.keys() | accepted.keys()
    )


@functools.cache
def _by_call() -> dict[str, Row]:
    return {example["call"]: example for example in bfcl.examples()}


def _plain(value: Any) -> Any:
    """As BFCL does, ignore the letter case, the spaces and some punctuation of a string."""
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, bool):  # Python holds True equal to 1.
        return {"boolean": value}
    if isinstance(value, str) and value != bfcl.LEFT_OUT:
        return {"text": re.sub(r"[ ,./\-_*^]", "", value).lower()}
    return value


def replies(
    model: Any, tokenizer: Any, prompts: Sequence[Sequence[Row]], max_new_tokens: int
) -> list[str]:
    """The greedy reply to each chat."""
    return [each.text for each in chat_replies(model, tokenizer, prompts, max_new_tokens)]
