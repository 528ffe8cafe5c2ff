"""Tune a causal language model with QLoRA: 4-bit frozen weights, and an adapter in float32.

    python train_qlora.py --model HuggingFaceTB/SmolLM2-135M --data pairs.jsonl --out tuned --merge

Each line of the data is one example: {"prompt": "The zip broke at once.", "answer": "bad"}
A tenth of the examples is held out. It needs `pip install "bitsandbytes>=0.50"`.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")  # Use one GPU. This must precede torch.
os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")  # Loading in threads can crash on a Mac.

import torch
import transformers
from datasets import Dataset
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description="Tune a model on prompts and answers with QLoRA.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--data", type=Path, required=True, help="JSON Lines of prompt and answer")
parser.add_argument("--out", type=Path, default="outputs/qlora", help="a new or empty folder")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--learning-rate", type=float, default=2e-4)
parser.add_argument("--max-length", type=int, default=1024, help="longer examples are left out")
parser.add_argument("--no-4bit", action="store_true", help="plain LoRA, with no bitsandbytes")
parser.add_argument("--merge", action="store_true", help="needs 4 bytes of RAM for each weight")
options = parser.parse_args()
if any(options.out.glob("*")):
    parser.error(f"{options.out} is not empty. Choose another --out.")

tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="right")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
tokenizer.chat_template = None  # We train on plain prompts, so a chat template would mislead.


def encode(example: dict[str, str]) -> dict[str, list[int]]:
    """Score only the answer and the end token."""
    if None in (example["prompt"], example["answer"]):
        raise ValueError("The prompt or the answer is null.")
    prompt = tokenizer.encode(f"Text: {example['prompt']}\nAnswer:")
    answer = tokenizer.encode(f" {example['answer']}", add_special_tokens=False)
    answer.append(tokenizer.eos_token_id)
    return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}


encoded = []
with options.data.open(encoding="utf-8-sig") as lines:  # load_dataset would rewrite dates.
    for number, line in enumerate(lines, 1):
        try:
            encoded += [encode(json.loads(line))] if line.strip() else []
        except (ValueError, KeyError, TypeError) as error:
            parser.error(f"Cannot use line {number} of {options.data}: {error!r}")
# The longest example sets the peak. Cutting one short would remove its answer.
fitting = [example for example in encoded if len(example["input_ids"]) <= options.max_length]
print(f"{len(fitting)} of {len(encoded)} examples fit in --max-length.")
if len(fitting) < 2:
    parser.error("At least two examples must fit. Raise --max-length, or bring more data.")
dataset = Dataset.from_list(fitting).train_test_split(0.1, seed=0)

bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
fp16 = torch.cuda.is_available() and not bf16  # A T4 only emulates bfloat16.
dtype = torch.bfloat16 if bf16 else torch.float16 if fp16 else torch.float32
device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
loading: dict[str, Any] = {"dtype": dtype, "device_map": device, "use_kernels": False}
if not options.no_4bit:
    loading["quantization_config"] = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
base = AutoModelForCausalLM.from_pretrained(options.model, **loading)
quantized = [layer for layer in base.modules() if hasattr(layer, "quant_state")]
for layer in quantized:
    layer.support_avx512bf16_for_cpu = False  # That path passes no gradient back.
print(
    f"{len(quantized)} layers are in 4 bits. Weights: {base.get_memory_footprint() / 1e6:,.0f} MB"
)

transformers.set_seed(0)  # LoRA's A matrices start from random values.
config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, target_modules="all-linear")
model = get_peft_model(base, config)  # PEFT keeps the adapter in float32.
kind = "activation" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient"
args = TrainingArguments(
    str(options.out),
    max_steps=options.steps,
    learning_rate=options.learning_rate,
    warmup_steps=0.1,
    per_device_train_batch_size=1,
    per_device_eval_batch_size=1,
    gradient_accumulation_steps=4,
    **{f"{kind}_checkpointing": True},  # Older releases call it gradient checkpointing.
    bf16=bf16,
    fp16=fp16,
    eval_strategy="epoch",  # With no compute_metrics, evaluation keeps no logits.
    eval_on_start=True,
    logging_steps=10,
    save_strategy="no",
    report_to="none",
)
collator = transformers.DataCollatorForSeq2Seq(tokenizer)  # It pads the labels with -100.
Trainer(model, args, collator, dataset["train"], dataset["test"]).train()
if torch.cuda.is_available():
    print(f"The peak was {torch.cuda.max_memory_allocated() / 1e9:.1f} GB.")
model.save_pretrained(str(options.out / "adapter"), save_embedding_layers=False)
tokenizer.save_pretrained(options.out / "adapter")

if options.merge:  # A merge into 4-bit weights would round the adapter's change away.
    full = AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float32, use_kernels=False
    )
    adapted = PeftModel.from_pretrained(full, str(options.out / "adapter"), torch_device="cpu")
    adapted.merge_and_unload().save_pretrained(options.out / "merged")
    tokenizer.save_pretrained(options.out / "merged")
