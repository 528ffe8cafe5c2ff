"""Lesson 05's script: what it scores, what it saves, and what preflight makes of it."""

import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[2] / "examples" / "lora_with_trainer.py"
VERDICTS = {"lovely": "good", "torn": "bad"}


@pytest.fixture
def arguments(build, tmp_path, workplace):
    model, tokenizer = build("llama")
    tokenizer.chat_template = "{{ messages }}"
    model.save_pretrained(tmp_path / "base")
    tokenizer.save_pretrained(tmp_path / "base")
    examples = [
        {"prompt": f"Size {size} is {word}", "answer": verdict, "label": "a stray column"}
        for size in range(5, 15)
        for word, verdict in VERDICTS.items()
    ]
    (tmp_path / "data").write_text("\n".join(map(json.dumps, examples)))
    return ["--model", "base", "--data", "data", "--out", "tuned"]


def test_the_saved_model_answers_a_held_out_prompt_and_stops(run, capsys):
    example = run("--steps", "100", "--learning-rate", "2e-2")["example"]
    tokenizer = AutoTokenizer.from_pretrained("tuned/merged")
    assert tokenizer.chat_template is None
    scored = [label for label in example["labels"] if label != -100]
    assert tokenizer.decode(scored).strip() == example["answer"] + tokenizer.eos_token
    assert f"{tokenizer.decode(example['input_ids'])}\nWanted:" in capsys.readouterr().out

    ids = torch.tensor([example["input_ids"]])
    merged = AutoModelForCausalLM.from_pretrained("tuned/merged")
    assert merged.generate(ids[:, : -len(scored)], max_new_tokens=9).tolist() == ids.tolist()
    adapted = AutoPeftModelForCausalLM.from_pretrained(str(Path("tuned/adapter").resolve()))
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, atol=1e-3, rtol=1e-3)


def test_dates_stay_text_in_a_file_saved_on_windows(run):
    lines = (json.dumps({"prompt": "2020-01-01", "answer": "2020-01-02"}) for _ in range(10))
    Path("data").write_text("\n".join(lines) + "\n\n", encoding="utf-8-sig", newline="\r\n")
    example = run("--steps", "1")["example"]
    assert (example["prompt"], example["answer"]) == ("2020-01-01", "2020-01-02")


def test_it_refuses_to_overwrite(run, capsys):
    with pytest.raises(SystemExit):
        run("--out", "base")
    assert "is not empty" in capsys.readouterr().err


def test_preflight_finds_nothing(arguments, cli):
    result = cli("check", SCRIPT, "--json", "--", *arguments)
    assert result.returncode == 0, result.stdout + result.stderr
    assert json.loads(result.stdout)["findings"] == []


def test_a_null_is_refused_and_not_learned_as_the_word_none(run, capsys):
    Path("nulls").write_text('{"prompt": "a", "answer": "b"}\n{"prompt": "c", "answer": null}')
    with pytest.raises(SystemExit):
        run("--data", "nulls")
    assert "missing or null" in capsys.readouterr().err
