"""encode_chat, against the masks of the training templates that TRL's authors wrote."""

import copy
import functools
import re
from pathlib import Path

import pytest
import trl
from transformers import AutoTokenizer

from companion import CompanionError, encode_chat
from companion.course import retraining

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
FAMILIES = [
    *("cohere", "cohere2", "gemma", "gemma3", "gemma4", "inkling", "laguna", "lfm2", "llama3"),
    *("llama3_1", "mistral", "muse_glimmer", "phi3", "phi4", "phi4_mini"),
    *("qwen2_5", "qwen3_coder", "qwen3_instruct_2507", "smollm2"),
]
MARK = re.compile(
    r"<[|｜][^<>\s'\"]+[|｜]>|<\w+_of_\w+>|\[/?INST\]|<turn\|>|</assistant>|</?think>"
)


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]
    return [{"role": "system", "content": system}] * bool(system) + turns


TWO_TURNS = chat("Any pain?", "A little.", "Where?", "In my back.")
CHATS = {
    "one turn": chat("Any pain?", "A little."),
    "two turns": TWO_TURNS,
    "system": chat("Any pain?", "A little.", "Where?", "In my back.", system="Be brief."),
    "repeated": chat(*["assistant"] * 6),
    "empty": chat("Any pain?", "", "", "Yes."),
    "not ASCII": chat("Dói?", "你好 🙂", "Где?", "🙂 não"),
    "lines": chat("Two lines?", "One.\n\nTwo.", "Code?", "if x:\n    pass"),
    "the user speaks last": chat("Any pain?", "A little.", "Where?"),
}


@functools.cache
def vocabulary(kind):
    if kind == "bytes":
        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    else:
        tokenizer = copy.deepcopy(retraining.llama_tokenizer())
    marks = {m for path in TEMPLATES.glob("*.jinja") for m in MARK.findall(path.read_text("utf-8"))}
    tokenizer.add_tokens(sorted(marks), special_tokens=True)
    tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
    return tokenizer


def with_template(name, kind="bytes"):
    tokenizer = vocabulary(kind)
    is_file = name and "{" not in name
    tokenizer.chat_template = (TEMPLATES / f"{name}.jinja").read_text("utf-8") if is_file else name
    return tokenizer


def scored(tokenizer, messages):
    """The text of each run of scored tokens."""
    labels = encode_chat(tokenizer, messages)["labels"]
    runs = "".join(" | " if label == -100 else f" {label}" for label in labels).split("|")
    return [tokenizer.decode(list(map(int, run.split()))) for run in runs if run.strip()]


def trls_labels(tokenizer, messages):
    """TRL's mask as labels, without the white space that it scores after an end of turn."""
    found = tokenizer.apply_chat_template(messages, return_assistant_tokens_mask=True)
    ids, mask = found["input_ids"], [*found["assistant_masks"], 0]
    for place in reversed(range(len(ids))):
        if not mask[place + 1] and not tokenizer.decode(ids[place]).strip():
            mask[place] = 0
    return ids, [token if keep else -100 for token, keep in zip(ids, mask, strict=False)]


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
@pytest.mark.parametrize("family", FAMILIES)
def test_it_agrees_with_trl_without_trls_markers(family, kind):
    for name, messages in CHATS.items():
        if (family, name) == ("gemma", "system"):
            continue  # The first Gemma has no system role.
        ids, labels = trls_labels(with_template(f"{family}_training", kind), messages)
        tokenizer = with_template(family, kind)
        assert ids == tokenizer.apply_chat_template(messages)["input_ids"], name
        assert encode_chat(tokenizer, messages) == {"input_ids": ids, "labels": labels}, name


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("smollm2", ["A little.<|im_end|>", "In my back.<|im_end|>"]),
        ("olmo3_instruct", ["A little.<|im_end|>", "In my back.</s>"]),
        ("glm4moe", ["\n<think></think>\nA little.<|user|>", "\n<think></think>\nIn my back."]),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}",
            [" A little.\n", " In my back.\n"],
        ),
    ],
)
def test_each_way_to_end_a_turn(template, expected):
    assert scored(with_template(template), TWO_TURNS) == expected


def test_the_assistant_may_speak_first_or_twice():
    messages = [{"role": "assistant", "content": text} for text in ("Hello.", "Anyone?")]
    assert scored(with_template("smollm2"), messages) == ["Hello.<|im_end|>", "Anyone?<|im_end|>"]


def test_a_tool_call_is_scored_and_its_result_is_not():
    call = {"type": "function", "function": {"name": "pulse", "arguments": {"arm": "left"}}}
    messages = [
        {"role": "user", "content": "My pulse?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "72"},
        {"role": "assistant", "content": "Normal."},
    ]
    _, labels = trls_labels(with_template("qwen2_5_training"), messages)
    assert encode_chat(with_template("qwen2_5"), messages)["labels"] == labels


@pytest.mark.parametrize("family", ["qwen3", "gptoss", "deepseek_r1_distill", "nemotron_3_nano"])
def test_a_template_that_rewrites_earlier_turns_is_refused(family):
    with pytest.raises(CompanionError, match="rewrites earlier turns: message 1"):
        encode_chat(with_template(family), TWO_TURNS)


def test_qwen3_works_for_one_turn_and_with_a_template_that_only_appends():
    reply = "<think>\n\n</think>\n\nA little.<|im_end|>"
    assert scored(with_template("qwen3"), CHATS["one turn"]) == [reply]
    tokenizer = with_template("qwen3_training")
    assert encode_chat(tokenizer, TWO_TURNS)["labels"] == trls_labels(tokenizer, TWO_TURNS)[1]


@pytest.mark.parametrize(
    ("template", "messages", "words"),
    [
        (None, TWO_TURNS, "no chat template"),
        ("smollm2", chat("Any pain?"), r"nothing to score. The roles are \['user'\]"),
        ("smollm2", [], "nothing to score"),
        ("smollm2", [*TWO_TURNS, {"role": "Assistant", "content": "Hi"}], "4 has the role 'Ass"),
        ("smollm2", [*TWO_TURNS, {"role": "assistant ", "content": "Hi"}], "would not be scored"),
        ("smollm2", [{"from": "gpt", "value": "Hi"}], "message 0 is {'from'"),
        ("smollm2", chat("Any pain?", None), "message 1 is"),
        ("smollm2", [TWO_TURNS], r"message 0 is \["),
        ("smollm2", "Any pain?", "not a str"),
        ("smollm2", {"messages": TWO_TURNS}, "not a dict"),
        ("gemma", CHATS["system"], "refuses these messages: System role"),
        ("idefics3", TWO_TURNS, "leaves out the content of message 1"),
    ],
)
def test_bad_input_is_named(template, messages, words):
    with pytest.raises(CompanionError, match=words):
        encode_chat(with_template(template), messages)
