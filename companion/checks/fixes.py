"""The code that a finding prints.

Each fix is run before the Trainer is built, and uses these names: `model`, `tokenizer`, `args`,
`train_dataset`, `eval_dataset`, `data_collator` and `optimizer`.
"""

import textwrap
from typing import Any

import datasets

COLLATOR = "data_collator = companion.PositionCollator(tokenizer)"
RIGHT_COLLATOR = 'data_collator = companion.PositionCollator(tokenizer, padding_side="right")'
ANY_COLLATOR = (
    "# For a language model, use companion.PositionCollator(tokenizer). Otherwise:\n"
    "data_collator = transformers.DataCollatorWithPadding(tokenizer)"
)
KEEP_COLUMNS = "args.remove_unused_columns = False"
KEEP_COLUMNS_AND_LABELS = (
    "# Best, name input_ids, attention_mask and labels in forward. Otherwise:\n"
    f'{KEEP_COLUMNS}\nargs.label_names = ["labels"]'
)
NO_ROWS = "# Print len(train_dataset) after each filter, split and map, to see which empties it."
RERUN = "# No known fault explains this. Run the code itself to get the whole traceback."


def each_row(dataset: Any, name: str, body: str, *, keep: bool = False) -> str:
    """Code that maps rows through `body`, or filters by it, in the way that suits the data set."""
    function = "keep" if keep else "mend"
    if isinstance(dataset, datasets.Dataset | datasets.IterableDataset):
        call = f"{name}.{'filter' if keep else 'map'}({function})"
    elif keep:
        call = f"[row for row in {name} if keep(row)]"
    else:
        call = f"[{{**row, **mend(row)}} for row in {name}]"
    return f"def {function}(row):\n{textwrap.indent(body, '    ')}\n\n{name} = {call}"


def each_column(dataset: Any, name: str, expression: str) -> str:
    """The same change to the ids, the labels and the mask, each of which is `v` in turn."""
    body = (
        'names = {"input_ids", "labels", "attention_mask"} & set(row)\n'
        f"return {{name: {expression.replace('{v}', 'row[name]')} for name in names}}"
    )
    return each_row(dataset, name, body)


def tokenize(trainer: Any, name: str) -> str:
    body = 'return {"input_ids": [*tokenizer.encode(row["text"]), tokenizer.eos_token_id]}'
    code = each_row(getattr(trainer, name, None), name, body)
    return f'# Tokenize first. Put the name of your own column for "text".\n{code}\n{COLLATOR}'


def rewrap(*changes: str, base: str = "") -> str:
    """Code that takes a PEFT adapter off, changes its config or its base, and makes it anew."""
    opening = [
        "# This starts the adapter afresh. You can make the same change where you first build it.",
        "config = model.active_peft_config",
        "model = model.get_base_model() if config.is_prompt_learning else model.unload()",
    ]
    closing = "model = peft.get_peft_model(model, config)"
    return "\n".join(filter(None, [*opening, base, *changes, closing]))


def on_base(anatomy: Any, code: str) -> str:
    return rewrap(base=code) if anatomy.peft else code
