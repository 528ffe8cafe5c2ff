"""Move a pretrained model onto a different tokenizer."""

import copy
import itertools
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from companion.corpus import Corpus, Source
from companion.embeddings import DEFAULT_STEPS, adapt, files
from companion.embeddings.method.new_embeddings import TokenMapping
from companion.embeddings.report import Adapted
from companion.errors import CompanionError
from companion.hf.devices import within_gpu_memory
from companion.tokenizer.vocabulary import BYTE_PIECE, Vocabulary

_LISTS_OF_IDS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias")
_COMPARED_PASSAGES = 3000
_REPURPOSED, _SMOOTHING = 4 / 3, 3  # A ratio of a token's counts, and what is first added to both.


def transplant(
    model: files.ModelSource,
    new_tokenizer: files.TokenizerSource,
    source: Source,
    out: str | Path | None = None,
    *,
    tokenizer: files.TokenizerSource | None = None,
    steps: int = DEFAULT_STEPS,
    seed: int = 0,
    column: str | None = None,
    encoding: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Adapted:
    """Move `model` onto `new_tokenizer`, learning from `source`, and report on held-out text.

    A token that both tokenizers have, and use about as often on `source`, keeps its embedding. The
    others are trained, and listed in `new_ids`. The layers never change. The special ids in the
    model's config and generation config follow the new tokenizer. The chat template is kept if the
    new tokenizer has its tokens, and has no template of its own. The other arguments are those of
    `extend`; `tokenizer` is the model's present one.
    """
    adapt.check_arguments(model, tokenizer, steps)
    corpus = Corpus(source, encoding=encoding)
    inputs = [*corpus.files, *files.local_folders(model, tokenizer, new_tokenizer)]
    with adapt.staging_folder(out, overwrite, inputs) as folder, within_gpu_memory():
        old_tokenizer = files.load_tokenizer(model if tokenizer is None else tokenizer)
        given = files.load_tokenizer(new_tokenizer)
        new = Vocabulary(given.backend_tokenizer)
        model, old = adapt.load_with_vocabulary(model, old_tokenizer)
        mapping = match_tokens(old_tokenizer, old, given, new)
        adaptation = adapt.Adaptation(corpus, column, seed, progress)

        if old_tokenizer.chat_template and not given.chat_template:
            if needs := _template_needs(old_tokenizer, given):
                adaptation.warn(f"the chat template was dropped. To keep it, {needs}")
            else:
                given = copy.copy(given)  # The caller's tokenizer must not change.
                given.chat_template = old_tokenizer.chat_template

        model.config.save_pretrained(folder)  # AutoTokenizer reads it to choose a class.
        files.save_tokenizer(given, folder)
        saved = files.load_tokenizer(folder)
        if saved(adaptation.held_out).input_ids != given(adaptation.held_out).input_ids:
            raise CompanionError(
                f"Beside a {model.config.model_type} model, AutoTokenizer loads the new tokenizer "
                f"as a {type(saved).__name__}, which gives other ids, so nothing was changed. "
                "Use a tokenizer of that class, or extend the present one."
            )
        adaptation.warn_about_export(folder)

        trained = refit_repurposed(mapping, adaptation.passages) if steps else mapping
        changes = adaptation.apply(model, trained, steps)
        _update_ids(model, saved, mapping, corpus.note)
        new_ids = sorted(trained.spellings)
        if out is not None:
            adapt.save(model, new_ids, folder)
    return adapt.result(model, saved, new_ids, changes, corpus, out)


def _template_needs(old: PreTrainedTokenizerFast, new: PreTrainedTokenizerFast) -> str:
    """What to add to `new` before it can take the chat template of `old`, or "" if nothing."""
    templates = old.chat_template
    text = "\n".join(templates.values()) if isinstance(templates, dict) else templates
    roles = [role for role in old.special_tokens_map if role in text]
    # A template may build a token from parts, as in '<|' + role + '|>', so it is rendered too.
    # The tokens that it names by role are blanked, because they follow the new tokenizer.
    for speakers in (["user", "assistant"], ["system", "user"]):
        chat = [{"role": speaker, "content": ""} for speaker in speakers]
        with suppress(Exception):  # A template can raise anything at a chat that it dislikes.
            text += old.apply_chat_template(chat, tokenize=False, **dict.fromkeys(roles, ""))
    known = new.get_vocab()
    missing = [
        token
        for token in old.get_added_vocab()
        if token.strip() and token in text and known.get(token) not in new.encode(token)
    ]
    needs = [f"set its {role}" for role in roles if role not in new.special_tokens_map]
    if missing:
        flags = " ".join(f'--user-token "{token}"' for token in missing)
        needs.append(f"add the tokens that it lacks (for train-tokenizer: {flags})")
    return f"change the new tokenizer: {', and '.join(needs)}" if needs else ""


def match_tokens(
    tokenizer: PreTrainedTokenizerFast,
    old: Vocabulary,
    target: PreTrainedTokenizerFast,
    new: Vocabulary,
) -> TokenMapping:
    """Match tokens by the bytes that they stand for, and special tokens by their roles."""
    starts = adapt.start_id(tokenizer, old), adapt.start_id(target, new)
    by_text = {old.texts[i]: i for i in reversed(_byte_pieces_last(old))}
    matches = {i: by_text[new.texts[i]] for i in _byte_pieces_last(new) if new.texts[i] in by_text}
    if old.byte_level == new.byte_level:
        matches |= {i: old.ids[new.pieces[i]] for i in matches if new.pieces[i] in old.ids}
    for role in adapt.SPECIAL_IDS:
        new_id, old_id = getattr(target, role), getattr(tokenizer, role)
        if new_id is not None and old_id is not None:
            matches.setdefault(new_id, old_id)
    matches.setdefault(starts[1], starts[0])
    # Two tokens with the same embedding would split one probability, so only the first to match an
    # old token keeps its embedding. EOS comes before BOS, which matters where one token was both.
    first_match = {old_id: new_id for new_id, old_id in reversed(matches.items())}
    kept = {new_id: old_id for old_id, new_id in first_match.items()}
    # SmolLM2 cannot spell some bytes. They must not copy a chat model's start token, which opens
    # every turn.
    unknown = [] if tokenizer.unk_token_id is None else [tokenizer.unk_token_id]
    spellings = {
        i: [matches[i]] if i in matches else old.spell(new.texts[i]) or unknown
        for i in range(len(new))
        if i not in kept
    }
    return TokenMapping(old, new, kept, spellings, *starts)


def refit_repurposed(mapping: TokenMapping, passages: list[str]) -> TokenMapping:
    """Treat as new each shared token that the two tokenizers use in different places.

    A piece such as "in" now starts words whose old tokens are gone, or has lost its places to new
    tokens. Its old embedding would predict it as often as before, so it is only a starting point.
    """
    old_counts, new_counts = (
        Counter(itertools.chain.from_iterable(vocabulary.encode(passages[:_COMPARED_PASSAGES])))
        for vocabulary in (mapping.old, mapping.new)
    )
    kept, spellings = dict(mapping.kept), dict(mapping.spellings)
    for new_id, old_id in mapping.kept.items():
        fewer, more = sorted([old_counts[old_id], new_counts[new_id]])
        if (
            more + _SMOOTHING > _REPURPOSED * (fewer + _SMOOTHING)
            and new_id not in mapping.new.added
        ):
            spellings[new_id] = [kept.pop(new_id)]
    return mapping._replace(kept=kept, spellings=spellings)


def _byte_pieces_last(vocabulary: Vocabulary) -> list[int]:
    """Sort the ids. `<0x61>` stands for the same byte as `a`, but is never used."""
    return sorted(
        range(len(vocabulary)), key=lambda i: bool(BYTE_PIECE.match(vocabulary.pieces[i]))
    )


def _update_ids(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    mapping: TokenMapping,
    note: Callable[[str], None],
) -> None:
    moved = {old_id: new_id for new_id, old_id in mapping.kept.items()}
    for config in {id(c): c for c in (model.config, model.config.get_text_config())}.values():
        _update_config(config, tokenizer, moved)
    _update_config(model.generation_config, tokenizer, moved)
    for name in _LISTS_OF_IDS:
        if getattr(model.generation_config, name, None):
            setattr(model.generation_config, name, None)
            note(f"the generation config's {name} held old ids, and was cleared")
    embedding = model.get_input_embeddings()
    if getattr(embedding, "padding_idx", None) is not None:
        embedding.padding_idx = tokenizer.pad_token_id


def _update_config(config: object, tokenizer: PreTrainedTokenizerFast, moved: dict) -> None:
    stated = {name for name in vars(config) if name.endswith("_token_id")}
    for name in stated | {"eos_token_id", "bos_token_id", "pad_token_id"}:
        before = getattr(config, name, None)
        survivors = [
            moved[i] for i in (before if isinstance(before, list) else [before]) if i in moved
        ]
        own = [getattr(tokenizer, name)] if name in adapt.SPECIAL_IDS else []
        # A chat model stops on several tokens, and goes on doing so for those that survive.
        ids = own + survivors if name == "eos_token_id" else own or survivors
        ids = [i for i in dict.fromkeys(ids) if i is not None]
        setattr(config, name, ids if len(ids) > 1 else next(iter(ids), None))
