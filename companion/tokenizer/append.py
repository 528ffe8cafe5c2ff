"""Write learned tokens into a saved tokenizer's files, after every id that it already has."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from companion.errors import CompanionError
from companion.tokenizer.continue_bpe import Parts
from companion.tokenizer.export import parse_model

_Piece = ModelProto.SentencePiece


def append(spec: dict[str, Any], tokens: Sequence[Parts]) -> None:
    """Extend the contents of a `tokenizer.json`, in place."""
    vocab, merges = spec["model"]["vocab"], spec["model"]["merges"]
    # On loading, an added token that the BPE vocabulary lacks is renumbered to come after it.
    vocab.update({added["content"]: added["id"] for added in spec["added_tokens"]})
    first_id = max(vocab.values()) + 1
    vocab.update({"".join(parts): first_id + rank for rank, parts in enumerate(tokens)})
    merges += [list(parts) for parts in tokens if len(parts) == 2]


def append_pieces(model_file: Path, spec: dict[str, Any]) -> None:
    """Give a `tokenizer.model` the pieces of the extended `spec` that it lacks."""
    proto = parse_model(model_file.read_bytes())
    pieces = {token_id: piece for piece, token_id in spec["model"]["vocab"].items()}
    added = {token["id"]: token for token in spec["added_tokens"]}
    for token_id, known in enumerate(proto.pieces):
        if token_id not in added and pieces.get(token_id) != known.piece:
            raise CompanionError(
                f"tokenizer.model and tokenizer.json disagree about id {token_id}. Remove the "
                "one that the model was not trained with."
            )
    # A lower score merges later. Llama's lowest is -1e9, where float32 has no room for "minus 1".
    score = numpy.float32(min(piece.score for piece in proto.pieces))
    for token_id in range(len(proto.pieces), max(pieces) + 1):
        if token_id in added:
            kind = _Piece.CONTROL if added[token_id]["special"] else _Piece.USER_DEFINED
            proto.pieces.add(piece=pieces[token_id], score=0, type=kind)
        else:
            score = min(score - 1, numpy.nextafter(score, -numpy.inf))
            proto.pieces.add(piece=pieces[token_id], score=score)
    proto.trainer_spec.vocab_size = len(proto.pieces)
    model_file.write_bytes(proto.SerializeToString())
