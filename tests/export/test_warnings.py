"""When the warnings about an export appear. test_llama_cpp.py shows that they are true."""

import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import companion

pytestmark = pytest.mark.slow


@pytest.fixture
def extend(tmp_path):
    def extend(text):
        tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
        config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes, **ids)
        model, texts = AutoModelForCausalLM.from_config(config), [f"{n} {text}" for n in range(200)]
        return companion.extend(model, texts, tmp_path, tokenizer=tokenizer, new_tokens=5, steps=0)

    return extend


def test_extend_warns_before_its_work_and_check_warns_afterwards(extend, tmp_path, capsys):
    extend("Мы идём на работу")
    said = capsys.readouterr().err
    assert said.index("will probably refuse") < said.index("Scoring the model")

    file = tmp_path / "tokenizer_config.json"
    config = json.loads(file.read_bytes())
    del config["first_learned_token_id"]  # Release 0.1.0 did not write it.
    file.write_text(json.dumps(config))
    report = companion.check(tmp_path)
    assert report.ok and [finding.code for finding in report.findings] == ["export-fails"]


def test_a_mere_possibility_is_not_a_finding(extend, tmp_path):
    assert "may refuse" in str(extend("今日は晴れています"))
    report = companion.check(tmp_path)
    assert not report.findings and "may refuse" in report.unchecked[0]
