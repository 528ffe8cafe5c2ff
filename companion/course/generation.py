"""Greedy replies to many prompts, with a line of progress."""

from collections.abc import Sequence
from typing import Any

from companion.course import lesson
from companion.evaluation.scoring import Reply, continuations
from companion.heap import free_memory, trim

# A large batch is much quicker on a CPU, but its KV cache has to fit in Binder's memory.
_TOKENS_PER_BATCH = 3600


def chat_replies(
    model: Any, tokenizer: Any, chats: Sequence[Any], max_new_tokens: int
) -> list[Reply]:
    """The tokens that open every prompt, such as few-shot examples, are read only once."""
    free_memory()  # A trainer that has just finished still holds its optimizer.
    prompts = tokenizer.apply_chat_template(list(chats), add_generation_prompt=True)["input_ids"]
    shared = 0
    while shared < min(map(len, prompts)) - 1 and len({ids[shared] for ids in prompts}) == 1:
        shared += 1
    line, done = lesson.StatusLine(), 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        line.show(f"Writing: {done} of {len(prompts)} replies")
        trim()

    stops = model.generation_config.eos_token_id
    if not isinstance(stops, list):
        stops = [tokenizer.eos_token_id if stops is None else stops]
    written = continuations(
        model,
        [ids[shared:] for ids in prompts],
        max_new_tokens,
        stops,
        batch_size=max(1, _TOKENS_PER_BATCH // (max(map(len, prompts)) + max_new_tokens)),
        preamble=prompts[0][:shared],
        advance=advance,
    )
    line.close()
    texts = tokenizer.batch_decode(written, skip_special_tokens=True)
    return [
        Reply(text.strip(), sum(token not in stops for token in ids), ids[-1] in stops)
        for text, ids in zip(texts, written, strict=True)
    ]
