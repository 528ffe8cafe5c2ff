"""Check what has been saved: a tokenizer, a model or a PEFT adapter."""

from pathlib import Path
from typing import Any

import peft
import transformers
from safetensors import safe_open
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM
from transformers.models.auto import modeling_auto as auto

from companion.checks import adapters, vocabulary, weights
from companion.checks import tokenizer as tokenizer_checks
from companion.checks.anatomy import Anatomy
from companion.checks.report import Log, describe, plural, some
from companion.embeddings.files import load_tokenizer
from companion.errors import CompanionError

_TOKENIZER_FILES = "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json"
_SAVE_AGAIN = "# Save it again with save_pretrained, into an empty folder."
_TASK_CLASSES = {
    "CAUSAL_LM": AutoModelForCausalLM,
    "SEQ_2_SEQ_LM": auto.AutoModelForSeq2SeqLM,
    "SEQ_CLS": auto.AutoModelForSequenceClassification,
    "TOKEN_CLS": auto.AutoModelForTokenClassification,
    "QUESTION_ANS": auto.AutoModelForQuestionAnswering,
}


def check_folder(folder: Path, log: Log) -> None:
    has_tokenizer = any((folder / name).is_file() for name in _TOKENIZER_FILES)
    has_adapter, has_model = ((folder / f"{p}config.json").is_file() for p in ("adapter_", ""))
    if not (has_tokenizer or has_adapter or has_model):
        inner = sorted({file.parent.name for file in folder.glob("*/*config.json")})
        hint = f" Did you mean one of the folders in it: {some(inner)}?" if inner else ""
        raise CompanionError(f"{folder} holds no tokenizer, model or adapter.{hint}")

    tokenizer = None
    if has_tokenizer:
        try:
            tokenizer = load_tokenizer(folder)
        except CompanionError as error:
            lone = [name for name in _TOKENIZER_FILES if (folder / name).is_file()]
            convert = 'companion.convert_tokenizer(f"{folder}/tokenizer.model", "new_tokenizer")'
            log.add(
                "load-fails", str(error), convert if lone == ["tokenizer.model"] else _SAVE_AGAIN
            )
        else:
            with log.probe("The tokenizer's files"):
                tokenizer_checks.files_agree(folder, tokenizer, log)
    model = None
    if (has_adapter or has_model) and not any(folder.glob("*.safetensors")):
        log.skip("The weights", "there is no safetensors file, and a pickle is never opened.")
    elif has_adapter:
        with log.probe("The adapter"):
            model = _adapter(folder, tokenizer, log)
    elif has_model:
        model = _model(folder, log)
    check_objects(model, tokenizer, log)


def check_objects(model: Any, tokenizer: Any, log: Log) -> None:
    if tokenizer is not None:
        with log.probe("The tokenizer"):
            tokenizer_checks.loses_text(tokenizer, log, unknown_is_loss=True)
            tokenizer_checks.unreachable(tokenizer, log)
            log.scope.append(f"A tokenizer of {len(tokenizer):,} tokens.")
    if model is None:
        return
    anatomy = Anatomy(model, tokenizer)
    with log.probe("The weights"):
        weights.finite(anatomy, log)
        vocabulary.tied_weights(anatomy, log)
        log.scope.append(f"The weights of a {type(anatomy.core or model).__name__}.")
    if anatomy.peft:
        with log.probe("The adapter"):
            adapters.task_type(anatomy, log)
            adapters.target_modules(anatomy, log)
    if tokenizer is None:
        log.skip("The fit between model and tokenizer", "there is no tokenizer.")
    else:
        with log.probe("The fit between model and tokenizer"):
            _fit(anatomy, log)


def _fit(anatomy: Anatomy, log: Log) -> None:
    tokenizer = anatomy.tokenizer
    if anatomy.rows and (last := max(tokenizer.get_vocab().values())) >= anatomy.rows:
        log.add(
            "token-out-of-range",
            f"The tokenizer can give {anatomy.name(last)}, but the model has rows for ids 0 to "
            f"{anatomy.rows - 1}.",
            f"model.resize_token_embeddings({last + 1})  # and then train the new rows",
        )
    if not anatomy.causal or anatomy.peft:  # Trainer saves no generation config with an adapter
        return
    end, source = tokenizer.eos_token_id, "The tokenizer's end token is"
    if isinstance(tokenizer.chat_template, str):
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "The end"}]
        after = tokenizer.apply_chat_template(chat, tokenize=False).rpartition("The end")[2]
        closing = tokenizer.encode(after, add_special_tokens=False)
        markers = [i for i in closing if i in tokenizer.added_tokens_decoder]
        if markers and not anatomy.stop_ids.intersection(markers):
            end, source = markers[0], "The chat template ends an answer with"
        elif markers:
            return
    if end is not None and end not in anatomy.stop_ids:
        stops = sorted(anatomy.stop_ids)
        log.add(
            "stop-token-mismatch",
            f"{source} {anatomy.name(end)}, but generate stops at "
            f"{' or '.join(map(anatomy.name, stops)) or 'no token'}.",
            f"model.generation_config.eos_token_id = {[*stops, end]}",
        )


def _load(source: str, kind: Any = None, **options: Any) -> tuple[Any, dict[str, Any]]:
    if kind is None:
        names = AutoConfig.from_pretrained(source, trust_remote_code=False).architectures or [""]
        kind = getattr(transformers, names[0], AutoModel)
        if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
            kind = AutoModel
    safely = {"use_safetensors": True, "trust_remote_code": False, "output_loading_info": True}
    return kind.from_pretrained(source, dtype="auto", **safely, **options)


def _model(folder: Path, log: Log) -> Any:
    try:
        model, loading = _load(str(folder), ignore_mismatched_sizes=True)
    except Exception as error:  # transformers and safetensors share no base class
        return log.add("load-fails", f"The model does not load: {describe(error)}", _SAVE_AGAIN)
    if wrong := sorted(loading["mismatched_keys"]):
        name, stored, wanted = wrong[0]
        seen = f"{name} is stored as {list(stored)}, but config.json asks for {list(wanted)}."
        return log.add("load-fails", seen, _SAVE_AGAIN)
    if missing := sorted(loading["missing_keys"]):
        seen = f"{plural(len(missing), 'weight')} would start at random: {some(missing, 2)}."
        log.add("load-fails", seen, _SAVE_AGAIN)
    return model


def _adapter(folder: Path, tokenizer: Any, log: Log) -> Any:
    """The adapter on its base, which is resized if that is what it takes."""
    try:
        config = peft.PeftConfig.from_pretrained(str(folder))
        with safe_open(folder / "adapter_model.safetensors", "pt") as file:
            stored = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except Exception as error:
        return log.add("load-fails", f"The adapter cannot be read: {describe(error)}", _SAVE_AGAIN)
    source, task = (
        config.base_model_name_or_path,
        getattr(config.task_type, "value", config.task_type),
    )
    if any(name.startswith("base_model.model." * 2) for name in stored):
        seen = f"get_peft_model was called twice for this adapter. {adapters.TWICE}"
        return log.add("adapter-reload-fails", seen, adapters.ONCE)
    kind = _TASK_CLASSES.get(task or "")
    heads = [shape[0] for name, shape in stored.items() if name.endswith(_CLASSIFIERS)]
    try:
        base, _ = _load(source or "", kind, **({"num_labels": heads[-1]} if heads else {}))
    except Exception as error:
        return log.skip("The adapter", f"its base, {source!r}, did not load. {describe(error)}")

    stock = Anatomy(base)
    layers = [n for n, m in base.named_modules() if m in (stock.embedding, stock.head)]
    whole = [s[0] for n, s in stored.items() if n.endswith(".weight") and len(s) == 2
             and "lora_" not in n and any(f".{layer}." in n for layer in layers)]  # fmt: skip
    chosen = getattr(config, "trainable_token_indices", None) or []
    trained = (
        {*(i for ids in chosen.values() for i in ids)} if isinstance(chosen, dict) else {*chosen}
    )
    needed = max(whole, default=max(stock.rows, max(trained, default=0) + 1, len(tokenizer or ())))
    if needed != stock.rows:
        pad = {tokenizer.pad_token_id} if tokenizer else set()
        lost = [] if whole else sorted({*range(stock.rows, needed)} - trained - pad)
        log.add(
            "adapter-reload-fails",
            f"The adapter was trained with {needed:,} embedding rows, and its base, {source}, has "
            f"{stock.rows:,}."
            + (f" It does not hold the rows of ids {some([*map(str, lost)])}." if lost else ""),
            (
                "# Train again with trainable_token_indices, so that the rows are saved.\n"
                * bool(lost)
            )
            + f"model.resize_token_embeddings({needed})  # on the base, before the adapter\n"
            "model = peft.PeftModel.from_pretrained(model, folder)",
            # AutoPeftModel does that resize by itself, when it finds the tokenizer.
            warn=not lost and tokenizer is not None and len(tokenizer) == needed,
        )
        base.resize_token_embeddings(needed, mean_resizing=False)
    try:
        model = peft.PeftModel.from_pretrained(base, str(folder), torch_device="cpu")
    except Exception as error:
        return log.add(
            "adapter-reload-fails", f"On {source}, it fails with {describe(error)}", _BASE
        )
    loaded = peft.get_peft_model_state_dict(model, save_embedding_layers=bool(whole))
    if odd := sorted(name for name in loaded.keys() ^ stored.keys() if not any(
        f".{layer}." in name for layer in layers
    )):  # fmt: skip
        seen = (
            f"On {source}, {plural(len(odd), 'weight')} of the adapter are left out or left unset"
        )
        log.add("adapter-reload-fails", f"{seen}, with no error: {some(odd, 2)}.", _BASE)
    return model


_CLASSIFIERS = ".score.weight", ".classifier.weight", ".classifier.out_proj.weight"
_BASE = "# Set base_model_name_or_path in adapter_config.json to the model that you trained on."
