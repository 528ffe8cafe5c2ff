"""Tune a causal language model with LoRA and Trainer, merge the adapter, and try the result.

    python lora_with_trainer.py --model HuggingFaceTB/SmolLM2-135M --data pairs.jsonl --out tuned

Each line of the data is one example: {"prompt": "The zip broke at once.", "answer": "bad"}
A tenth of the examples is held out.
"""

import argparse
import json
from pathlib import Path

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description="Tune a model on prompts and answers with LoRA.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--data", type=Path, required=True, help="JSON Lines of prompt and answer")
parser.add_argument("--out", type=Path, default="outputs/tuned", help="a new or empty folder")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--learning-rate", type=float, default=1e-3)
options = parser.parse_args()
if any(options.out.glob("*")):
    parser.error(f"{options.out} is not empty. Choose another --out.")

tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="right")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
tokenizer.chat_template = None  # We train on plain prompts, so a chat template would mislead.
PROMPT = "Text: {prompt}\nAnswer:"


def encode(example: dict[str, str]) -> dict[str, list[int]]:
    """Score only the answer and the end token."""
    if None in (example["prompt"], example["answer"]):
        parser.error(f"A prompt or an answer is missing or null: {dict(example)}")
    prompt = tokenizer.encode(PROMPT.format_map(example))
    answer = tokenizer.encode(f" {example['answer']}", add_special_tokens=False)
    answer.append(tokenizer.eos_token_id)
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


with options.data.open(encoding="utf-8-sig") as lines:  # load_dataset would rewrite dates.
    dataset = Dataset.from_list([json.loads(line) for line in lines if line.strip()])
dataset = dataset.select_columns(["prompt", "answer"]).map(encode).train_test_split(0.1, seed=0)

transformers.set_seed(0)  # LoRA's A matrices start from random values.
# On a GPU, transformers would otherwise download kernels, which fails offline.
base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, use_kernels=False)
config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
model = get_peft_model(base, config)
args = TrainingArguments(
    str(options.out),
    max_steps=options.steps,
    learning_rate=options.learning_rate,
    warmup_steps=0.1,
    per_device_train_batch_size=2,
    per_device_eval_batch_size=2,
    gradient_accumulation_steps=2,
    eval_strategy="epoch",
    eval_on_start=True,
    logging_steps=10,
    save_strategy="no",
    report_to="none",
)
collator = transformers.DataCollatorForSeq2Seq(tokenizer)  # It pads the labels with -100.
Trainer(model, args, collator, dataset["train"], dataset["test"]).train()

model.save_pretrained(str(options.out / "adapter"))
merged = model.merge_and_unload().eval()
merged.save_pretrained(options.out / "merged")
tokenizer.save_pretrained(options.out / "merged")

example = dataset["test"][0]
inputs = tokenizer(PROMPT.format_map(example), return_tensors="pt").to(merged.device)
output = merged.generate(**inputs, max_new_tokens=40, do_sample=False)
print(f"{tokenizer.decode(output[0])}\nWanted: {example['answer']}")
