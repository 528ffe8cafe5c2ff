"""Write a SentencePiece BPE model as a folder that sentencepiece and transformers read alike."""

import json
import math
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

from google.protobuf.message import DecodeError
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors

from companion.errors import CompanionError
from companion.folders import TOKENIZER_FILES, user_path, whole_folder
from companion.tokenizer.verify import verify_folder

SPACE = "▁"
_Piece = ModelProto.SentencePiece
_LARGEST_MODEL = 100_000_000  # bytes; 256,000 pieces take under 5 MB


def convert_tokenizer(model_file: str | Path, out: str | Path, *, overwrite: bool = False) -> Path:
    """Turn a Llama-style `tokenizer.model` into a verified folder, and return its path.

    The folder holds the model file, unchanged, with `tokenizer.json` and `tokenizer_config.json`.
    """
    path = user_path(model_file)
    path = path / "tokenizer.model" if path.is_dir() else path
    if not path.is_file():
        raise CompanionError(f"There is no file at {path}. Name a tokenizer.model file.")
    if path.stat().st_size > _LARGEST_MODEL:
        raise CompanionError(f"{path} is over 100 MB, so it is not a SentencePiece model.")
    with whole_folder(out, TOKENIZER_FILES, overwrite=overwrite, inputs=[path]) as folder:
        write_folder(path.read_bytes(), folder)
    return Path(out)


def write_folder(serialized: bytes, folder: Path) -> None:
    """Write and verify the three files for a serialized SentencePiece model."""
    proto = parse_model(serialized)
    spec = proto.trainer_spec
    ids = {"unk": spec.unk_id, "bos": spec.bos_id, "eos": spec.eos_id, "pad": spec.pad_id}
    roles = {f"{role}_token": proto.pieces[i].piece for role, i in ids.items() if i >= 0}
    # LlamaTokenizer would rebuild the pipeline its own way. The generic class keeps the JSON's.
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **roles,
    }
    (folder / "tokenizer.model").write_bytes(serialized)
    (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    _build(proto).save(str(folder / "tokenizer.json"))
    if any(piece.type == _Piece.USER_DEFINED for piece in proto.pieces):
        list_added_tokens(folder)
    verify_folder(folder)


def list_added_tokens(folder: Path) -> None:
    """Repeat the added tokens in `tokenizer_config.json`, where llama.cpp's converter reads them.

    It takes a user token in `tokenizer.model` for an ordinary piece, which no merge leads to.
    """
    added = json.loads((folder / "tokenizer.json").read_bytes())["added_tokens"]
    config = json.loads((file := folder / "tokenizer_config.json").read_bytes())
    config["added_tokens_decoder"] = {token.pop("id"): token for token in added}
    file.write_text(json.dumps(config, indent=2), encoding="utf-8")


def parse_model(serialized: bytes) -> ModelProto:
    try:
        proto = ModelProto.FromString(serialized)
    except DecodeError:
        proto = ModelProto()
    if not proto.pieces:
        raise CompanionError(
            "This is not a SentencePiece model. (Llama 3's tokenizer.model is a tiktoken file, "
            "and a clone made without Git LFS holds only a pointer.)"
        )
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    differences = {
        "is not BPE": trainer.model_type != TrainerSpec.BPE,
        "has no byte pieces": not trainer.byte_fallback,
        "normalizes text": bool(normalizer.precompiled_charsmap),
        "removes extra whitespace": normalizer.remove_extra_whitespaces,
        "puts spaces at the ends of pieces": trainer.treat_whitespace_as_suffix,
    }
    if found := [what for what, differs in differences.items() if differs]:
        raise CompanionError(
            f"Only Llama-style models can be converted exactly. This one {', '.join(found)}. "
            "Train one with companion.train_tokenizer."
        )
    return proto


def _build(proto: ModelProto) -> Tokenizer:
    vocab = {piece.piece: index for index, piece in enumerate(proto.pieces)}
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == _Piece.NORMAL}
    unknown = proto.pieces[proto.trainer_spec.unk_id].piece
    tokenizer = Tokenizer(
        models.BPE(vocab, _merges(scores), unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    # Not the Metaspace pre-tokenizer: it adds no prefix to text that starts with a space.
    prefixed = proto.normalizer_spec.add_dummy_prefix
    prefix: list[normalizers.Normalizer] = [normalizers.Prepend(SPACE)] if prefixed else []
    strip = [decoders.Strip(" ", left=1)] if prefixed else []
    user_tokens = [piece.piece for piece in proto.pieces if piece.type == _Piece.USER_DEFINED]
    if prefixed and user_tokens:
        # `tokenizers` searches for a token's normalized form, so a token alone gets no prefix.
        alone = rf"\A{SPACE}(?=(?:{'|'.join(literal_patterns(user_tokens))})\z)"
        prefix.append(normalizers.Replace(Regex(alone), ""))
    tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), *strip]
    )
    special = (p.piece for p in proto.pieces if p.type in (_Piece.UNKNOWN, _Piece.CONTROL))
    tokenizer.add_special_tokens([AddedToken(piece, normalized=False) for piece in special])
    # If user tokens were cut out before normalizing, the text after each would gain a space.
    tokenizer.add_tokens([AddedToken(token, normalized=True) for token in user_tokens])
    if (start_id := proto.trainer_spec.bos_id) >= 0:
        start = proto.pieces[start_id].piece
        tokenizer.post_processor = processors.TemplateProcessing(
            single=[start, "$A"],
            pair=[start, "$A", f"{start}:1", "$B:1"],
            special_tokens=[(start, start_id)],
        )
    return tokenizer


def literal_patterns(tokens: Iterable[str]) -> list[str]:
    """Regular expressions for the tokens, longest first. All hex escapes, so safe in SQL too."""
    longest_first = sorted(tokens, key=len, reverse=True)
    return ["".join(f"\\x{{{ord(c):x}}}" for c in token) for token in longest_first]


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """For each piece, best first, the pair from which sentencepiece builds it.

    sentencepiece ranks pieces and `tokenizers` ranks pairs. What happens inside a piece does not
    depend on its neighbours, so only one of its splits ever occurs; listing the others would break
    ties differently. Among equal scores (Llama's runs of spaces) the longer piece goes first,
    which copies sentencepiece's preference for the leftmost pair.
    """
    merges = []
    for piece in sorted(scores, key=lambda piece: (-scores[piece], -len(piece))):
        parts = list(piece)
        joined = [scores.get(left + right, -math.inf) for left, right in pairwise(parts)]
        while len(parts) > 2 and (score := max(joined)) > -math.inf:
            best = joined.index(score)  # the leftmost, among equals
            parts[best] += parts.pop(best + 1)
            del joined[best]
            if best > 0:
                joined[best - 1] = scores.get(parts[best - 1] + parts[best], -math.inf)
            if best < len(joined):
                joined[best] = scores.get(parts[best] + parts[best + 1], -math.inf)
        if len(parts) == 2 and parts[0] in scores and parts[1] in scores:
            merges.append((parts[0], parts[1]))
    return merges
