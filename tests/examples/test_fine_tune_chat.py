"""Lesson 08's script: what it scores, what it saves, and what it refuses."""

import json
from pathlib import Path

import pytest
import trl
from transformers import AutoModelForCausalLM, AutoTokenizer

from companion import encode_chat

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "examples" / "fine_tune_chat.py"
TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def chat(size):
    contents = f"Is size {size} in?", "Yes", "Is it torn?", "No"
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def write(chats):
    lines = (json.dumps({"messages": messages, "label": "a stray column"}) for messages in chats)
    Path("data").write_text("\n".join(lines) + "\n\n", encoding="utf-8-sig", newline="\r\n")


@pytest.fixture
def arguments(build, workplace):
    model, tokenizer = build("llama")
    tokenizer.chat_template = (TEMPLATES / "mistral.jinja").read_text(encoding="utf-8")
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    write(map(chat, range(10, 30)))
    return ["--model", "base", "--data", "data", "--out", "tuned"]


def test_the_saved_folder_gives_each_reply_through_its_own_template_and_stops(run):
    encode = run("--steps", "80", "--learning-rate", "2e-2")["encode"]
    tokenizer = AutoTokenizer.from_pretrained("tuned/merged")
    model = AutoModelForCausalLM.from_pretrained("tuned/merged")
    messages = chat(31)
    assert encode(messages) == encode_chat(tokenizer, messages)
    for place in 1, 3:
        options = {"add_generation_prompt": True, "return_tensors": "pt"}
        prompt = tokenizer.apply_chat_template(messages[:place], **options)
        output = model.generate(**prompt, max_new_tokens=5)[0, prompt["input_ids"].shape[1] :]
        assert tokenizer.decode(output).strip() == messages[place]["content"] + tokenizer.eos_token


def refusal(run, capsys, *more):
    with pytest.raises(SystemExit):
        run(*more)
    return capsys.readouterr().err


def test_it_refuses_what_it_cannot_use(run, capsys):
    assert "is not empty" in refusal(run, capsys, "--out", "base")
    assert "raise --max-length" in refusal(run, capsys, "--max-length", "5")
    template = Path("base/chat_template.jinja")
    template.write_bytes((TEMPLATES / "qwen3.jinja").read_bytes())
    assert "rewrites earlier turns" in refusal(run, capsys)
    write([chat(1)[:1]])
    assert 'the role "assistant"' in refusal(run, capsys)
    template.unlink()
    assert "no chat template" in refusal(run, capsys)


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ({"role": "Assistant", "content": "Yes"}, "one of the roles"),
        ({"role": "assistant", "content": None}, "needs a text"),
        ({"role": "assistant"}, "KeyError('content')"),
    ],
)
def test_a_bad_message_is_refused_with_its_line(run, capsys, message, cause):
    bad = chat(2)
    bad[1] = message
    write([chat(1), bad, chat(3)])
    said = refusal(run, capsys)
    assert "line 2 of data" in said and cause in said


def test_preflight_finds_nothing(arguments, cli):
    result = cli("check", SCRIPT, "--json", "--", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout)["findings"] == []
