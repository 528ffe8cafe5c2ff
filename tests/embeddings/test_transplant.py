import copy
from collections import Counter
from itertools import chain

import pytest
import torch
from sentencepiece import SentencePieceProcessor
from transformers import AutoModelForCausalLM, AutoTokenizer, BertTokenizer

import companion
from companion import CompanionError
from companion.embeddings.transplant import match_tokens
from companion.tokenizer.vocabulary import Vocabulary


def transplant(model, tokenizer, target, texts, out=None, steps=4):
    options = {"tokenizer": tokenizer, "steps": steps, "progress": False}
    return companion.transplant(model, target, texts, out, **options)


def spelt(tokenizer, text):
    """The id of the one token that spells `text` in the middle of a sentence."""
    before = tokenizer.encode("1", add_special_tokens=False)
    (token_id,) = tokenizer.encode("1" + text, add_special_tokens=False)[len(before) :]
    return token_id


@pytest.mark.parametrize(
    ("model_type", "family", "target", "options"),
    [
        ("gpt2", "bytes", "larger", {}),
        ("llama", "pieces", "bytes", {}),
        ("llama", "larger", "pieces", {"pad_token_id": 799, "dtype": "bfloat16"}),
        ("phi", "bytes", "pieces", {"spare_rows": 30}),
        ("falcon", "pieces", "larger", {"added": ["<bot>:"]}),
        ("qwen3", "bytes", "larger", {"tie_word_embeddings": True}),
    ],
)
def test_across_families_through_a_save_and_a_reload(
    tiny, tokenizer_folders, portuguese, tmp_path, model_type, family, target, options
):
    model, old = tiny(model_type, family, **options)
    before = copy.deepcopy(model)
    result = transplant(model, old, tokenizer_folders[target], portuguese[:40], tmp_path / "out")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    new = AutoTokenizer.from_pretrained(tmp_path / "out")

    given = AutoTokenizer.from_pretrained(tokenizer_folders[target])
    assert new(portuguese[:5]).input_ids == given(portuguese[:5]).input_ids
    if target != "bytes":
        reference = SentencePieceProcessor(str(tmp_path / "out/tokenizer.model"))
        assert reference.encode(portuguese[0], add_bos=True) == new.encode(portuguese[0])
    assert loaded.config.vocab_size == len(new) and loaded.dtype == before.dtype
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    for config in (loaded.config, loaded.generation_config):
        ids = config.bos_token_id, config.eos_token_id, config.pad_token_id
        assert ids == (new.bos_token_id, new.eos_token_id, new.pad_token_id)

    shared = {spelt(new, text): spelt(old, text) for text in (" de", "a", "ç", "\n", " a", "7")}
    shared[new.eos_token_id] = old.eos_token_id
    new_ids = sorted(set(shared) - set(result.new_ids))
    old_ids = [shared[i] for i in new_ids]
    # None of these tokenizers joins a line end or a 7 to anything, so both use those alike.
    assert {new.eos_token_id, spelt(new, "\n"), spelt(new, "7")} <= set(new_ids)
    for name, weight in loaded.state_dict().items():
        was = before.state_dict()[name]
        if len(was) == before.config.vocab_size:
            assert torch.equal(weight[new_ids], was[old_ids])
        else:
            assert torch.equal(weight, was)
    assert loaded.generate(**new("Uma", return_tensors="pt"), max_new_tokens=3).max() < len(new)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_it_keeps_the_quality_that_a_bare_swap_loses(
    pretrained, tokenizer_folders, portuguese, bits_per_byte, tied
):
    model, old = pretrained(tied)
    train, test = portuguese[:250], [text[:150] for text in portuguese[250:]]
    closed, trained = (
        transplant(copy.deepcopy(model), old, tokenizer_folders["bytes"], train, steps=steps)
        for steps in (0, 60)
    )
    scores = [
        bits_per_byte(m, closed.tokenizer, test) for m in (model, closed.model, trained.model)
    ]
    assert scores == sorted(scores, reverse=True)
    assert scores[2] < 1.1 * bits_per_byte(model, old, test) < 0.7 * scores[0]


@pytest.mark.parametrize(("family", "target"), [("bytes", "larger"), ("larger", "pieces")])
def test_a_shared_token_is_trained_only_if_its_use_has_changed(
    tiny, tokenizer_folders, portuguese, family, target
):
    model, old = tiny(family=family)
    rows = model.lm_head.weight.detach().clone()
    closed, trained = (
        transplant(copy.deepcopy(model), old, tokenizer_folders[target], portuguese[:40], steps=n)
        for n in (0, 4)
    )
    new = trained.tokenizer
    counts = [Counter(chain(*each(portuguese[:40]).input_ids)) for each in (old, new)]
    ratios = {True: [], False: []}
    for new_id in set(range(len(new))) - set(closed.new_ids):
        old_id = (rows == closed.model.lm_head.weight[new_id]).all(dim=1).nonzero().item()
        is_trained = new_id in trained.new_ids
        assert torch.equal(trained.model.lm_head.weight[new_id], rows[old_id]) != is_trained
        fewer, more = sorted([counts[0][old_id], counts[1][new_id]])
        if more == 0:
            assert not is_trained
        elif more > 100:
            ratios[is_trained].append(fewer / more)
    assert max(ratios[True]) < 0.85 and min(ratios[False]) > 0.65


def test_the_same_tokenizer_changes_nothing(tiny, portuguese):
    for family in ("bytes", "pieces"):
        model, tokenizer = tiny(family=family)
        before = copy.deepcopy(model.state_dict())
        result = transplant(model, tokenizer, tokenizer, portuguese[:40])
        assert result.new_ids == []
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_model_whose_start_token_was_its_end_token_still_stops(
    pretrained, tokenizer_folders, portuguese
):
    """With one row for both, greedy decoding would write `<s>`, the lower id, and go on."""
    model, old = map(copy.deepcopy, pretrained(True, "bytes"))
    assert old.bos_token == old.eos_token
    result = transplant(model, old, tokenizer_folders["larger"], portuguese[:40])
    new = result.tokenizer
    logits = model(**new(portuguese[0], return_tensors="pt")).logits[0]
    assert (logits[:, new.eos_token_id] - logits[:, new.bos_token_id]).median() > 3


def test_a_chat_model_keeps_the_stop_tokens_that_survive(tiny, tokenizer_folders, portuguese):
    model, old = tiny(family="bytes", added=["<|end|>", "<|gone|>"])
    old.chat_template = "{{ messages[0].content }}<|end|>"
    model.generation_config.eos_token_id = [old.eos_token_id, 401, 402]
    model.generation_config.suppress_tokens = [402]
    target = AutoTokenizer.from_pretrained(tokenizer_folders["larger"])
    target.add_special_tokens({"pad_token": "<pad>", "extra_special_tokens": ["<|end|>"]})
    row = model.lm_head.weight[401].clone()

    result = transplant(model, old, target, portuguese[:40])
    end = target.convert_tokens_to_ids("<|end|>")
    assert model.generation_config.eos_token_id == [2, end]
    assert torch.equal(model.lm_head.weight[end], row)
    assert model.config.pad_token_id == target.pad_token_id in result.new_ids
    assert model.generation_config.suppress_tokens is None
    assert "suppress_tokens" in str(result)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}<|user|>{{ m.content }}{{ eos_token }}{% endfor %}",
        "{% for m in messages %}{{ '<|' + m.role + '|>' + m.content + eos_token }}{% endfor %}",
        {"default": "{{ messages[0].content }}", "tool_use": "<|user|>"},
    ],
    ids=["literal", "built from parts", "named"],
)
def test_the_chat_template_is_kept_or_its_missing_tokens_are_named(
    tiny, tokenizer_folders, portuguese, tmp_path, template
):
    def chat_model():
        model, old = tiny(family="bytes", added=["<|user|>", "<|unused|>"])
        old.chat_template = template
        return model, old

    result = transplant(*chat_model(), tokenizer_folders["larger"], portuguese[:40], steps=0)
    assert result.tokenizer.chat_template is None
    assert '(for train-tokenizer: --user-token "<|user|>")' in str(result)

    options = {"vocab_size": 450, "user_tokens": ["<|user|>"], "progress": False}
    companion.train_tokenizer(portuguese, tmp_path / "new", **options)
    target = AutoTokenizer.from_pretrained(tmp_path / "new")
    result = transplant(*chat_model(), target, portuguese[:40], tmp_path / "out", steps=0)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == template
    assert "chat template" not in str(result) and target.chat_template is None

    target.chat_template = "its own"
    result = transplant(*chat_model(), target, portuguese[:40], steps=0)
    assert result.tokenizer.chat_template == "its own"


def test_a_template_that_names_a_role_needs_that_role(tiny, tokenizer_folders, portuguese):
    model, old = tiny(family="bytes")
    old.chat_template = "{{ bos_token }}{{ messages[0].content }}"
    target = AutoTokenizer.from_pretrained(tokenizer_folders["larger"], bos_token=None)
    result = transplant(model, old, target, portuguese[:40], steps=0)
    assert result.tokenizer.chat_template is None and "set its bos_token" in str(result)


def test_a_byte_that_cannot_be_spelt_does_not_copy_the_start_of_a_turn(tokenizer_folders):
    old = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M", bos_token="<|im_start|>")
    new = AutoTokenizer.from_pretrained(tokenizer_folders["pieces"])
    assert old.encode("\x04") == []
    vocabularies = [Vocabulary(tokenizer.backend_tokenizer) for tokenizer in (old, new)]
    mapping = match_tokens(old, vocabularies[0], new, vocabularies[1])
    assert mapping.spellings[new.convert_tokens_to_ids("<0x04>")] == [old.unk_token_id]


def test_tokenizers_that_cannot_work_are_refused(tiny, tokenizer_folders, portuguese):
    with pytest.raises(CompanionError, match="as a Qwen2Tokenizer"):
        transplant(*tiny("qwen2", "bytes"), tokenizer_folders["larger"], portuguese[:40])
    with pytest.raises(CompanionError, match="WordPiece"):
        transplant(*tiny(), BertTokenizer(), portuguese[:40])


@pytest.mark.slow
def test_the_command(tiny, tokenizer_folders, portuguese, cli, tmp_path):
    for part in tiny("gpt2", "bytes"):
        part.save_pretrained(tmp_path / "in")
    (tmp_path / "a.txt").write_text("\n".join(portuguese[:40]), encoding="utf-8")
    command = "transplant", "in", tokenizer_folders["larger"], "a.txt", "--out", "out", "--steps", 0
    result = cli(*command, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert "of the 800 tokens are new" in result.stdout and "Wrote out" in result.stdout
    again = cli(*command, cwd=tmp_path)
    assert again.returncode == 1 and "--overwrite" in again.stderr
    assert "Traceback" not in again.stderr
