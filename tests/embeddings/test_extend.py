import copy
import json
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from sentencepiece import SentencePieceProcessor
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    BertConfig,
    BertLMHeadModel,
    BertTokenizer,
    T5Tokenizer,
)

import companion
from companion import CompanionError
from companion.course.downloads.fetch import data_file
from companion.embeddings import adapt
from companion.embeddings.method import lm_head
from companion.evaluation import ordinary

MODELS = {
    "untied": {"model_type": "llama"},
    "tied": {"model_type": "gpt2", "n_positions": 64},
    "head bias": {"model_type": "phi"},
    "tied with a bias": {"model_type": "phi", "tie_word_embeddings": True},
    "few spare rows": {"model_type": "mpt", "spare_rows": 7},
    "many spare rows": {"model_type": "falcon", "spare_rows": 100},
    "added tokens": {"model_type": "mistral", "added": ["<human>:", "<bot>:"], "spare_rows": 3},
    "scaled inputs": {"model_type": "gemma"},
    "scaled logits": {"model_type": "granite", "logits_scaling": 4, "embedding_multiplier": 3},
}


def extend(model, tokenizer, texts, out=None, **options):
    settings = {"new_tokens": 40, "steps": 4, "progress": False} | options
    return companion.extend(model, texts, out, tokenizer=tokenizer, **settings)


def snapshot(model):
    return {name: weight.clone() for name, weight in model.state_dict().items()}


def assert_unchanged(model, before):
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("family", "dtype"), [("bytes", torch.float32), ("pieces", torch.bfloat16)], ids=str
)
@pytest.mark.parametrize("kind", MODELS)
def test_each_kind_through_a_save_and_a_reload(tiny, portuguese, tmp_path, kind, family, dtype):
    model, tokenizer = tiny(family=family, **MODELS[kind])
    before, size, rows = snapshot(model.to(dtype)), len(tokenizer), model.config.vocab_size
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    result = extend(model, tokenizer, portuguese[:40], tmp_path / "out")

    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    new = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert result.new_ids == list(range(size, size + 40)) and len(new) == size + 40
    assert json.loads((tmp_path / "out/new_token_ids.json").read_text()) == result.new_ids
    assert len(tokenizer) == size and new.get_vocab().items() >= tokenizer.get_vocab().items()
    assert loaded.dtype == model.dtype == dtype and loaded.config.vocab_size == max(rows, size + 40)
    assert (loaded.get_input_embeddings().weight is loaded.get_output_embeddings().weight) == tied
    assert_unchanged(loaded, model.state_dict())
    for name, weight in loaded.state_dict().items():
        is_table = len(before[name]) == rows
        kept = [i for i in range(len(before[name])) if not (is_table and i in result.new_ids)]
        assert torch.equal(weight[kept], before[name][kept]) and weight.isfinite().all(), name

    text = portuguese[-1][:150]
    ids = new.encode(text, add_special_tokens=False)
    assert new.decode(ids) == text and set(ids) & set(result.new_ids)
    assert new.tokenize("<bot>:") == tokenizer.tokenize("<bot>:")
    assert len(loaded.get_input_embeddings().weight[result.new_ids].unique(dim=0)) == 40
    if family == "pieces":
        reference = SentencePieceProcessor(str(tmp_path / "out/tokenizer.model"))
        assert reference.encode(text) == ids and len(reference) == len(new)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_effort_buys_quality(pretrained, portuguese, bits_per_byte, tied):
    model, tokenizer = pretrained(tied)
    train, test = portuguese[:250], [text[:150] for text in portuguese[250:]]
    closed, trained = (
        extend(copy.deepcopy(model), tokenizer, train, new_tokens=150, steps=steps)
        for steps in (0, 60)
    )
    naive = copy.deepcopy(model)
    naive.resize_token_embeddings(len(closed.tokenizer))

    untouched = bits_per_byte(model, tokenizer, test)
    scores = [
        bits_per_byte(m, closed.tokenizer, test) for m in (naive, closed.model, trained.model)
    ]
    assert scores == sorted(scores, reverse=True)
    assert scores[2] < 1.03 * untouched
    assert scores[0] > 1.08 * untouched  # 13% to 21%, as the CPU's rounding steers the pretraining


@pytest.mark.parametrize("kind", ["head bias", "scaled inputs", "scaled logits"])
def test_the_report_is_what_stock_transformers_measures(tiny, portuguese, bits_per_byte, kind):
    model, tokenizer = tiny(family="bytes", initializer_range=0.2, **MODELS[kind])
    english = ordinary.paragraphs()[: adapt._ENGLISH_HELD_OUT]
    before = bits_per_byte(model, tokenizer, english)
    result = extend(model, tokenizer, portuguese[:40])
    after = bits_per_byte(model, result.tokenizer, english)
    assert result.english.bits_per_byte_before == pytest.approx(before, rel=1e-4)
    assert result.english.bits_per_byte_after == pytest.approx(after, rel=1e-4)
    assert result.english.tokens_after == sum(map(len, result.tokenizer(english).input_ids))
    assert result.corpus.tokens_after < result.corpus.tokens_before


def test_two_parameters_that_share_their_memory_count_as_tied(tiny, portuguese):
    (tied, tokenizer), (shared, _) = (tiny("gpt2", "bytes") for _ in range(2))
    tied.half()
    shared.lm_head.weight = torch.nn.Parameter(shared.half().lm_head.weight.data)
    for model in (tied, shared):
        extend(model, tokenizer, portuguese[:40])
    assert_unchanged(shared, tied.state_dict())


def test_held_out_text_teaches_nothing(tiny):
    """Each passage repeats a word of its own, so a token for it shows that it was read."""
    texts = [f" ж{letter}" * 320 for letter in "абвгдезиклмн"]
    model, tokenizer = tiny()
    result = extend(model, tokenizer, texts, new_tokens=22, steps=0)
    assert sum(len(result.tokenizer.tokenize(text[1:3])) > 1 for text in texts) == 2
    assert result.corpus.size == pytest.approx(2 * len(texts[0].encode()), abs=4)


def test_runs_are_seeded_and_leave_the_caller_s_state_alone(tiny, portuguese):
    def run(seed):
        model, tokenizer = tiny("gpt2", "bytes")
        model.train().transformer.ln_f.requires_grad_(False)
        state, flags = torch.get_rng_state(), [p.requires_grad for p in model.parameters()]
        extend(model, tokenizer, portuguese[:40], seed=seed)
        assert torch.equal(torch.get_rng_state(), state) and model.training
        assert [p.requires_grad for p in model.parameters()] == flags
        assert all(p.grad is None for p in model.parameters())
        return model.lm_head.weight

    assert torch.equal(run(0), run(0)) and not torch.equal(run(0), run(1))


def test_the_new_ids_are_ready_for_peft_and_a_result_extends_again(tiny, portuguese, tmp_path):
    first = extend(*tiny(tie_word_embeddings=True), portuguese[:40], tmp_path / "first")
    second = extend(first.model, first.tokenizer, portuguese[:40], tmp_path / "second")
    ids = second.tokenizer.encode(portuguese[0], add_special_tokens=False)
    pieces = SentencePieceProcessor(str(tmp_path / "second/tokenizer.model"))
    assert second.new_ids[0] == first.new_ids[-1] + 1 and pieces.encode(portuguese[0]) == ids

    config = LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=second.new_ids)
    tuned = get_peft_model(second.model, config)
    tuned(input_ids=torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
    (rows,) = (p for name, p in tuned.named_parameters() if "trainable_tokens_delta" in name)
    assert len(rows) == 40 and rows.grad.any()


def test_mistral_s_tokenizer_in_its_own_class(build, portuguese, tmp_path):
    model, _ = build("llama")
    model.save_pretrained(tmp_path / "in")
    (tmp_path / "in/tokenizer.model").write_bytes(data_file("mistral-v1.model").read_bytes())
    (tmp_path / "in/tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    extend(tmp_path / "in", None, portuguese, tmp_path / "out", new_tokens=300, steps=0)
    new = AutoTokenizer.from_pretrained(tmp_path / "out")
    reference = SentencePieceProcessor(str(tmp_path / "out/tokenizer.model"))
    assert len(new) == len(reference) == 32300
    assert new(portuguese, add_special_tokens=False).input_ids == reference.encode(portuguese)


def test_an_interrupt_leaves_the_model_and_the_disk_alone(tiny, portuguese, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(lm_head, "fit", interrupt)
    model, tokenizer = tiny()
    before = snapshot(model.to(torch.float16))
    with pytest.raises(KeyboardInterrupt):
        extend(model, tokenizer, portuguese[:40], tmp_path / "out")
    assert_unchanged(model, before)
    assert all(weight.is_contiguous() for weight in model.parameters())  # safetensors needs that
    assert not list(tmp_path.iterdir())


def spoil(model):
    model.lm_head.weight.data[5] = torch.nan
    return model


def untie(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return model


BERT = BertConfig(vocab_size=500, hidden_size=32, num_hidden_layers=2, num_attention_heads=4)
BERT.initializer_range = 0.2
OTHER_MODELS = {
    "PEFT adapter": lambda tiny: companion.add_lora(tiny()[0]),
    "Expected a causal language model": lambda tiny: AutoModel.from_config(tiny()[0].config),
    "reads ahead": lambda tiny: BertLMHeadModel(BERT),
    "do not come straight": lambda tiny: tiny("gemma2")[0],
    "only 440 embeddings": lambda tiny: tiny(spare_rows=-10)[0],
    "not finite": lambda tiny: spoil(tiny()[0]),
    "config says otherwise": lambda tiny: untie(tiny("gpt2")[0]),
}


@pytest.mark.parametrize("message", OTHER_MODELS)
def test_other_models_are_refused_and_unchanged(tiny, portuguese, message):
    model = OTHER_MODELS[message](tiny)
    before = snapshot(model)
    with pytest.raises(CompanionError, match=message):
        extend(model, tiny()[1], portuguese[:40])
    assert_unchanged(model, before)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tokenizer": BertTokenizer()}, "WordPiece"),
        ({"tokenizer": T5Tokenizer()}, "Unigram"),
        ({"tokenizer": None}, "pass tokenizer="),
        ({"texts": ["Muito curto."]}, "too small"),
        ({"texts": []}, "too small"),
        ({"new_tokens": 0}, "1 to 100,000"),
        ({"new_tokens": 90_000}, "at most"),
        ({"steps": -1}, "0 or more"),
    ],
)
def test_bad_arguments(tiny, portuguese, change, message):
    model, tokenizer = tiny()
    with pytest.raises(CompanionError, match=message):
        extend(**{"model": model, "tokenizer": tokenizer, "texts": portuguese[:40]} | change)


def test_folders_that_cannot_be_used(tiny, portuguese, tmp_path):
    model, tokenizer = tiny()
    folder, texts = tmp_path / "model", portuguese[:40]
    model.config.save_pretrained(folder)
    with pytest.raises(CompanionError, match="Cannot load a tokenizer"):
        extend(folder, None, texts)
    tokenizer.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(CompanionError, match="safetensors"):
        extend(folder, None, texts)
    model.model.save_pretrained(folder)
    with pytest.raises(CompanionError, match=r"lacks 1 weight.*lm_head"):
        extend(folder, None, texts)
    with pytest.raises(CompanionError, match="would delete"):
        extend(folder, None, texts, folder, overwrite=True)
    with pytest.raises(CompanionError, match="is a file"):
        extend(folder / "config.json", None, texts)
    companion.add_lora(model).save_pretrained(folder)
    with pytest.raises(CompanionError, match="PEFT adapter"):
        extend(folder, None, texts)


@pytest.mark.slow
def test_the_command_writes_a_folder_that_needs_nothing_of_ours(tiny, portuguese, cli, tmp_path):
    for part in tiny("gpt2", "bytes"):
        part.save_pretrained(tmp_path / "in")
    (tmp_path / "a.txt").write_text("\n".join(portuguese[:40]), encoding="cp1252", errors="ignore")
    options = "--new-tokens", 20, "--steps", 2, "--encoding", "cp1252", "--out", "out"
    result = cli("extend", "in", "a.txt", *options, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "20 of the 421 tokens are new, with ids 401 to 420" in result.stdout
    assert "English" in result.stdout and "Building 20 embeddings" in result.stderr

    script = (
        "import sys, transformers; sys.modules['companion'] = None\n"
        "print(transformers.pipeline('text-generation', 'out')('ação', max_new_tokens=3))"
    )
    stock = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert "ação" in stock.stdout.decode(), stock.stderr


def test_files_that_published_models_really_have(tiny, portuguese, tmp_path):
    for part in tiny("gpt2", "bytes"):
        part.save_pretrained(tmp_path / "in")
    (tmp_path / "in/generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 400}')
    (tmp_path / "in/tokenizer.model").write_text("IQ== 0\nIg== 1\n")  # as Llama 3's begins
    extend(tmp_path / "in", None, portuguese[:40], tmp_path / "out", steps=0)
    settings = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config
    assert (settings.temperature, settings.eos_token_id) == (0.6, 400)
    assert not (tmp_path / "out/tokenizer.model").exists()


def test_a_table_of_word_counts_is_not_taken_for_text(tiny, portuguese, tmp_path):
    companion.count_words(portuguese, tmp_path / "counts.parquet", progress=False)
    with pytest.raises(CompanionError, match="running text"):
        extend(*tiny(), tmp_path / "counts.parquet")


def test_overwriting_removes_an_older_model_s_files_and_no_others(tiny, portuguese, tmp_path):
    older, older_tokenizer = tiny()
    older.save_pretrained(tmp_path, max_shard_size="50KB")
    older_tokenizer.chat_template = "{{ messages }}"
    older_tokenizer.save_pretrained(tmp_path)
    theirs = ["README.md", "pytorch_model.bin", "model-best.safetensors", "run/model.safetensors"]
    (tmp_path / "run").mkdir()
    for name in [*theirs, "tokenizer.model"]:
        (tmp_path / name).write_text("kept")
    chats = [
        {"id": "chat_0a", "messages": [{"role": "user", "content": text}]}
        for text in portuguese[:40]
    ]
    result = extend(*tiny("gpt2", "bytes"), chats, tmp_path, steps=0, overwrite=True)
    assert result.corpus.size > 2000
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.model_type == "gpt2"
    assert [(tmp_path / name).read_text() for name in theirs] == ["kept"] * 4
    assert {path.name for path in tmp_path.iterdir()} - {*theirs, "run"} == {
        "config.json",
        "generation_config.json",
        "model.safetensors",
        "new_token_ids.json",
        "tokenizer.json",
        "tokenizer_config.json",
    }


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("leftover", ["adapter_config.json", "tekken.json"])
@pytest.mark.parametrize("command", ["extend", "transplant"])
def test_a_file_that_would_load_over_the_output_is_refused_before_the_work(
    tiny, portuguese, tmp_path, command, leftover, overwrite
):
    if leftover == "adapter_config.json":
        companion.add_lora(tiny()[0]).save_pretrained(tmp_path)
    else:
        (tmp_path / leftover).write_text("{}")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    model, tokenizer = tiny()
    options = {"tokenizer": tokenizer, "steps": 0, "overwrite": overwrite}
    with pytest.raises(CompanionError, match=f"{leftover} belongs to"):
        if command == "extend":
            companion.extend(model, portuguese, tmp_path, new_tokens=5, **options)
        else:
            companion.transplant(model, tiny(family="larger")[1], portuguese, tmp_path, **options)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert model.config.vocab_size == len(tokenizer)
