"""Every fault that has a name: why it matters, and which lesson explains it.

The order is the order of a report: a fault comes before those that it can cause.
"""

from typing import NamedTuple

LESSONS = {
    1: "01_train_a_llama_tokenizer",
    2: "02_extend_a_vocabulary",
    3: "03_fix_nan_from_pad_tokens",
    4: "04_prefix_tune_falcon",
    5: "05_wire_trainer_with_peft",
    7: "07_debug_a_training_run",
}


class Code(NamedTuple):
    lesson: int
    why: str
    follows_from: tuple[str, ...] = ()  # an error with one of these codes explains this one


CODES = {
    "load-fails": Code(7, "Whoever is given this folder cannot use it."),
    "no-data": Code(5, "Trainer has nothing to make a batch from."),
    "columns-dropped": Code(
        5, "Trainer keeps only the columns that the model's forward names, and drops the rest."
    ),
    "collator-fails": Code(3, "Training stops at the first batch with such rows."),
    "task-type": Code(
        5, "The task type decides how PEFT calls the model, and whether a new head trains."
    ),
    "token-out-of-range": Code(
        3, "Every id is looked up, masked or not. The run crashes when it gets to this one."
    ),
    "too-long": Code(
        4, "The model crashes there, or reads positions that it was never trained on."
    ),
    "prefix-with-checkpointing": Code(
        4, "A prefix enters through the cache, and a checkpointed layer throws its cache away."
    ),
    "fp16-trainable": Code(
        3, "The fp16 scaler refuses such weights, and Adam's small numbers round to zero in them."
    ),
    "missing-attention-mask": Code(
        3, "The model reads the padding as text, so a row's result depends on its batch."
    ),
    "non-finite": Code(
        3,
        "One optimizer step spreads it to every weight, and Trainer then logs a loss of 0.0.",
        ("missing-attention-mask",),
    ),
    "no-supervised-labels": Code(3, "A row with no scored label teaches nothing."),
    "no-gradient": Code(7, "The run takes its full time, and these weights learn nothing."),
    "run-fails": Code(
        7, "The real run stops with the same error.", ("task-type", "non-finite", "fp16-trainable")
    ),
    "labels-misaligned": Code(
        7, "The model learns to predict the wrong token, so what it generates is nonsense."
    ),
    "labels-overwritten": Code(7, "The model is trained to write the prompts as well."),
    "padding-in-loss": Code(
        3, "The model is trained to write padding, and the loss no longer measures the text."
    ),
    "left-padding-positions": Code(
        4, "The model trains on positions that it will not see when it generates."
    ),
    "double-bos": Code(7, "The model trains on an opening that its prompts will not have."),
    "eos-not-learned": Code(
        3,
        "Nothing rewards the model for stopping, so it writes until it is cut off.",
        ("no-supervised-labels", "labels-misaligned"),
    ),
    "stop-token-mismatch": Code(
        7,
        "The model learns to end its answer, and generate carries on past that end.",
        ("labels-misaligned",),
    ),
    "new-tokens-frozen": Code(
        2, "The model cannot learn to read or write a token whose row stays as it was made."
    ),
    "untrained-token": Code(
        2, "The model cannot tell such a token from others, and here it cannot learn to."
    ),
    "tied-weights-split": Code(
        2, "A program that believes the config keeps one of the two, and gets another model."
    ),
    "target-modules-unmatched": Code(
        5, "PEFT says nothing if another name matches, and those layers get no adapter."
    ),
    "loss-scale": Code(
        5, "The gradients and the logged loss change with the number of accumulated batches."
    ),
    "no-eval-loss": Code(
        5,
        "There is no eval_loss to watch, and choosing the best checkpoint by it fails.",
        ("columns-dropped",),
    ),
    "adapter-reload-fails": Code(2, "The model that you load later is not the one you trained."),
    "tokenizer-loses-text": Code(1, "The model can neither read nor write that text."),
    "tokenizer-files-disagree": Code(
        1, "Programs read different files, so the model gets other ids than it was trained on."
    ),
    "unreachable-tokens": Code(
        2, "They take up rows, and never shorten any text.", ("tokenizer-files-disagree",)
    ),
}
