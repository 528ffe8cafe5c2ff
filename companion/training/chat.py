"""Labels for a chat, found by rendering it turn by turn, so the template needs no markers."""

from collections.abc import Mapping, Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerFast

from companion.errors import CompanionError
from companion.hf.chat import shared_start
from companion.training.padding import IGNORED

Messages = Sequence[Mapping[str, Any]]


def encode_chat(tokenizer: PreTrainedTokenizerFast, messages: Messages) -> dict[str, list[int]]:
    """Return `apply_chat_template`'s ids, and labels that score only what the assistant writes.

    That is each reply and its end of turn. In ChatML, the scored part is in brackets here::

        <|im_start|>user\\nHi<|im_end|>\\n<|im_start|>assistant\\n[Hello<|im_end|>]\\n

    A template that rewrites a turn once another follows it raises `CompanionError`.
    """
    _validate(tokenizer, messages)
    text = _render(tokenizer, messages)
    replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    spans = [_reply_span(tokenizer, messages, index, text) for index in replies]
    # The text is tokenized whole, because its parts alone could be cut into other tokens.
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    labels = [
        token if any(left < end and start < right for start, end in spans) else IGNORED
        for token, (left, right) in zip(encoded.input_ids, encoded.offset_mapping, strict=True)
    ]
    return {"input_ids": encoded.input_ids, "labels": labels}


def _reply_span(tokenizer: Any, messages: Messages, index: int, text: str) -> tuple[int, int]:
    """The characters of `text` that the model would write after the prompt for this reply."""
    before = list(messages[:index])
    answered = _render(tokenizer, [*before, messages[index]])
    prompt = _prompt(tokenizer, before)
    if not text.startswith(answered):
        answered = answered.removesuffix(tokenizer.eos_token or "")  # Phi-3 closes a whole chat so.
    if not (text.startswith(answered) and text.startswith(prompt)):
        raise CompanionError(
            f"The chat template rewrites earlier turns: message {index}, or the prompt for it, "
            "reads differently in the whole chat than when the model writes it. Set "
            "tokenizer.chat_template to a template that only appends. If its generation prompt "
            "opens a <think> block, the replies need one too."
        )
    content = messages[index].get("content")
    if isinstance(content, str) and (words := content.split()) and words[-1] not in answered:
        raise CompanionError(
            f"The chat template leaves out the content of message {index}. A template for images "
            'may need it as [{"type": "text", "text": ...}].'
        )
    marks = tuple(mark for mark in tokenizer.get_added_vocab() if mark.strip())
    if answered.rstrip().endswith(marks):
        # Generation stops at the end of turn, so the model never writes the line break after it.
        return len(prompt), len(answered.rstrip())
    # GLM has no end of turn. It stops by writing the mark that opens the next turn.
    stop = max((len(mark) for mark in marks if text.startswith(mark, len(answered))), default=0)
    return len(prompt), len(answered) + stop


def _prompt(tokenizer: Any, before: Messages) -> str:
    """What the model has read when it starts its reply."""
    if before:
        prompt = _render(tokenizer, before, add_generation_prompt=True)
        if prompt != _render(tokenizer, before):
            return prompt
    # With no generation prompt to go by, a reply starts where two different replies part.
    one, two = (_render(tokenizer, [*before, {"role": "assistant", "content": c}]) for c in "AB")
    return shared_start([one, two]).rstrip(" ")


def _render(tokenizer: Any, messages: Messages, **options: bool) -> str:
    try:
        return tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
    except (TemplateError, TypeError) as error:
        raise CompanionError(f"The chat template refuses these messages: {error}") from error


def _validate(tokenizer: Any, messages: Messages) -> None:
    if not getattr(tokenizer, "chat_template", None):
        raise CompanionError(
            "The tokenizer has no chat template. Load the one of the model's instruct version, "
            "or set tokenizer.chat_template."
        )
    if not tokenizer.is_fast:
        raise CompanionError("encode_chat needs a fast tokenizer, which knows its tokens' offsets.")
    shape = 'a list of messages such as {"role": "user", "content": "Hi"}'
    if isinstance(messages, str) or not isinstance(messages, Sequence):
        raise CompanionError(f"A chat is {shape}, and not a {type(messages).__name__}.")
    for index, message in enumerate(messages):
        fields = message if isinstance(message, Mapping) else {}
        has_content = isinstance(fields.get("content"), str | list) or fields.get("tool_calls")
        if not (isinstance(fields.get("role"), str) and has_content):
            raise CompanionError(f"A chat is {shape}, but message {index} is {message!r:.80}.")
        if (role := fields["role"]) != "assistant" and role.strip().lower() == "assistant":
            raise CompanionError(
                f"Message {index} has the role {role!r}, so it would not be scored. Spell it "
                '"assistant", as chat templates do.'
            )
    if "assistant" not in (roles := sorted({message["role"] for message in messages})):
        raise CompanionError(
            f'No message has the role "assistant", so there is nothing to score. The roles are '
            f"{roles}."
        )
