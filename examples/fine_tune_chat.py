"""Tune a chat model on whole conversations with SFTTrainer, merge it, and try the result.

    python fine_tune_chat.py --data chats.jsonl --out tuned

Each line of the data is one conversation, of any number of turns, which the user opens:
{"messages": [{"role": "user", "content": "Any pain?"}, {"role": "assistant", "content": "No."}]}
A tenth of the conversations is held out.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description="Tune a chat model on conversations with LoRA.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--data", type=Path, required=True, help="JSON Lines of messages")
parser.add_argument("--out", type=Path, default="outputs/chat", help="a new or empty folder")
parser.add_argument("--max-length", type=int, default=1024, help="longer chats are left out")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--learning-rate", type=float, default=1e-3, help="2e-4 suits a 7B model")
options = parser.parse_args()
if any(options.out.glob("*")):
    parser.error(f"{options.out} is not empty. Choose another --out.")

tokenizer = AutoTokenizer.from_pretrained(options.model)
if not tokenizer.chat_template:
    parser.error(f"{options.model} has no chat template. Choose its instruct version.")
ROLES = "system", "user", "assistant", "tool"


def encode(messages: list[dict[str, str]]) -> dict[str, list[int]]:
    """Score each reply from the end of its prompt to the end of its turn."""
    for message in messages:
        if message["role"] not in ROLES or not isinstance(message["content"], str):
            raise ValueError(f"{message} needs a text, and one of the roles {ROLES}.")
    ids = tokenizer.apply_chat_template(messages)["input_ids"]
    labels = [-100] * len(ids)
    for i in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
        prompt = tokenizer.apply_chat_template(messages[:i], add_generation_prompt=True)
        answered = tokenizer.apply_chat_template(messages[: i + 1])["input_ids"]
        start, end = len(prompt["input_ids"]), len(answered)
        # The prompt's last token may merge with the start of the reply, so it is not compared.
        if ids[:end] != answered or ids[: start - 1] != prompt["input_ids"][:-1]:
            raise ValueError("The template rewrites earlier turns. See exercise 2 of lesson 08.")
        labels[start:end] = ids[start:end]
    if max(labels) < 0:
        raise ValueError('No message has the role "assistant".')
    return {"input_ids": ids, "labels": labels}


examples = []
with options.data.open(encoding="utf-8-sig") as lines:  # load_dataset would rewrite dates.
    for number, line in enumerate(lines, 1):
        try:
            examples += [encode(json.loads(line)["messages"])] if line.strip() else []
        except (ValueError, KeyError, TypeError) as error:
            parser.error(f"Cannot use line {number} of {options.data}: {error!r}")
fitting = [example for example in examples if len(example["input_ids"]) <= options.max_length]
print(f"{len(fitting)} of {len(examples)} conversations fit in --max-length.")
if len(fitting) < 2:
    parser.error("At least two conversations must fit. Bring more, or raise --max-length.")
dataset = Dataset.from_list(fitting).train_test_split(0.1, seed=0)

# Checkpointing is on by default, and trades time for memory. TRL's versions name it differently.
kind = "activation" if hasattr(SFTConfig, "activation_checkpointing") else "gradient"
no_checkpointing: dict[str, Any] = {f"{kind}_checkpointing": False}
args = SFTConfig(
    str(options.out),
    max_steps=options.steps,
    learning_rate=options.learning_rate,
    warmup_steps=0.1,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    gradient_accumulation_steps=4,
    max_length=None,  # Truncation would cut a reply off before its end of turn.
    bf16=False,
    eval_strategy="epoch",
    eval_on_start=True,
    save_strategy="no",
    report_to="none",
    **no_checkpointing,
)
set_seed(0)  # LoRA's A matrices start from random values.
# On a GPU, transformers would otherwise download kernels, which fails offline.
trainer = SFTTrainer(
    AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_kernels=False),
    args,
    train_dataset=dataset["train"],
    eval_dataset=dataset["test"],
    processing_class=tokenizer,
    peft_config=LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear"),
)
trainer.train()

folder = options.out / "merged"
trainer.model.merge_and_unload().save_pretrained(folder)
tokenizer.save_pretrained(folder)  # This saves the chat template too.

# Try the saved folder, since that is all that another program gets.
merged = AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
example = dataset["test"][0]
start = next(place for place, label in enumerate(example["labels"]) if label != -100)
ids = torch.tensor([example["input_ids"][:start]])
output = merged.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=60)
print(tokenizer.decode(output[0]))
