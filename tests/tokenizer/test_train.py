import re

import pytest
from sentencepiece import SentencePieceProcessor

from companion import CompanionError, train_tokenizer


def pieces(folder):
    model = SentencePieceProcessor(str(folder / "tokenizer.model"))
    return [model.id_to_piece(i) for i in range(len(model))]


@pytest.mark.parametrize("asked", [100, 100_000])
def test_the_suggested_size_works(portuguese, tmp_path, asked):
    with pytest.raises(CompanionError, match="Ask for at") as error:
        train_tokenizer(portuguese[:20], tmp_path / "out", vocab_size=asked)
    assert not any(tmp_path.iterdir())
    size = int(re.search(r"Ask for at \w+ (\d+)", str(error.value))[1])
    train_tokenizer(portuguese[:20], tmp_path / "out", vocab_size=size)
    assert len(pieces(tmp_path / "out")) == size


def test_a_long_line_is_not_skipped(portuguese, tmp_path):
    train_tokenizer([*portuguese[:20], "lhama " * 5000], tmp_path, vocab_size=500)
    assert "▁lhama" in pieces(tmp_path)


def test_an_empty_corpus(tmp_path):
    with pytest.raises(CompanionError, match="no text"):
        train_tokenizer(["", "  ", None], tmp_path)
