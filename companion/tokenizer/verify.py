"""Check that the two tokenizer files in a folder agree and lose no text."""

from pathlib import Path

from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from companion.errors import CompanionError

AWKWARD_TEXTS = (
    "",
    " ",
    " a leading space",
    "two  spaces and a trailing one ",
    "\tdef f():\n" + " " * 37 + "return 1234\r\n\n",
    "ação, ac\u0327a\u0303o, ﬁn",
    "🦙 👩‍🔬",
    "日本語 ภาษาไทย ᚠᚢᚦ",
)


def verify_folder(folder: Path) -> None:
    """Raise unless both files give the same ids for awkward text and for every piece's own text."""
    reference = SentencePieceProcessor(model_proto=(folder / "tokenizer.model").read_bytes())
    converted = Tokenizer.from_file(str(folder / "tokenizer.json"))
    added = [token.content for token in converted.get_added_tokens_decoder().values()]
    pieces = (reference.id_to_piece(i).replace("▁", " ") for i in range(len(reference)))
    for text in (*AWKWARD_TEXTS, *pieces):
        if any(token in text for token in added):
            continue  # only `tokenizers` looks for these in text
        ids = converted.encode(text, add_special_tokens=False).ids
        if ids != reference.encode(text):
            raise CompanionError(
                f"tokenizer.model and tokenizer.json would give different ids for {text!r}, so "
                "nothing was written. Use this model through sentencepiece alone."
            )
        if not text == converted.decode(ids) == reference.decode(ids):
            raise CompanionError(f"The tokenizer loses part of {text!r}, so nothing was written.")
