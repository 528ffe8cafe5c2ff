"""Small tokenizers of both families, and tiny models that have learned a little with them."""

import functools
import math

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GPT2Tokenizer

import companion

ROLES = ("bos", "eos", "pad")
SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
WIDE = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}


@pytest.fixture(scope="session")
def tokenizer_folders(portuguese, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("t") for name in ("bytes", "pieces", "larger")}
    for name, size in {"pieces": 450, "larger": 800}.items():
        companion.train_tokenizer(portuguese, folders[name], vocab_size=size, progress=False)
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(
        portuguese, trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet)
    )
    vocab, merges = models.BPE.read_file(*backend.model.save(str(tmp_path_factory.mktemp("t"))))
    GPT2Tokenizer(vocab, merges).save_pretrained(folders["bytes"])  # its end token comes last
    return folders


@pytest.fixture(scope="session")
def tiny(tokenizer_folders):
    def tiny(model_type="llama", family="pieces", spare_rows=0, added=(), **config):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_folders[family])
        tokenizer.add_tokens(list(added))
        ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ROLES}
        sizes = SIZES | ({} if model_type in ("gpt2", "mpt", "falcon", "bloom") else WIDE)
        config = AutoConfig.for_model(
            model_type, vocab_size=len(tokenizer) + spare_rows, **sizes | ids | config
        )
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config).eval()
        if model.get_output_embeddings().bias is not None:
            torch.nn.init.normal_(model.get_output_embeddings().bias)
        return model, tokenizer

    return tiny


@pytest.fixture(scope="session")
def pretrained(tiny, portuguese):
    """A random model has no quality to keep, so these learn Portuguese for a few seconds."""

    @functools.cache
    def pretrained(tied, family="pieces"):
        model, tokenizer = tiny("llama", family, tie_word_embeddings=tied, hidden_size=48)
        ids = torch.tensor([i for row in tokenizer(portuguese[:250]).input_ids for i in row])
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        for _ in range(200):
            batch = ids[torch.randint(len(ids) - 96, (6, 1)) + torch.arange(96)]
            batch[:, 0] = tokenizer.bos_token_id
            model(batch, labels=batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return model, tokenizer

    return pretrained


@pytest.fixture
def bits_per_byte():
    """Measured with stock transformers alone."""

    @torch.no_grad()
    def bits_per_byte(model, tokenizer, texts):
        nats = 0.0
        for ids in tokenizer(texts, add_special_tokens=False).input_ids:
            row = torch.tensor([tokenizer.bos_token_id, *ids])
            logits = model(row[None], attention_mask=torch.ones(1, len(row))).logits[0, :-1]
            nats += torch.nn.functional.cross_entropy(logits.float(), row[1:], reduction="sum")
        return float(nats) / math.log(2) / len("".join(texts).encode())

    return bits_per_byte
