"""Add <human>: and <bot>: to a model, train them along with LoRA, and save the merged model.

    python add_chat_tokens.py --model HuggingFaceTB/SmolLM2-135M --data chats.jsonl --out tuned

Each line of the data is one dialogue, which ends with a turn of the assistant:
{"messages": [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "Hello."}]}
"""

import argparse
from pathlib import Path

import torch
import transformers as hf
from datasets import load_dataset
from peft import LoraConfig, get_peft_model

parser = argparse.ArgumentParser(description="Teach a model two new speaker tags.")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
parser.add_argument("--data", required=True, help="a JSON Lines file with a messages column")
parser.add_argument("--out", type=Path, default="outputs/chat", help="a new or empty folder")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--max-length", type=int, default=256, help="longer dialogues are left out")
parser.add_argument("--learning-rate", type=float, default=1e-3)
options = parser.parse_args()
if any(options.out.glob("*")):
    parser.error(f"{options.out} is not empty. Choose another --out.")

TAGS = ["<human>:", "<bot>:"]
tokenizer = hf.AutoTokenizer.from_pretrained(options.model, padding_side="right")
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
pieces = tokenizer(TAGS, add_special_tokens=False).input_ids  # This must come before add_tokens.
tokenizer.add_tokens([hf.AddedToken(tag, normalized=False) for tag in TAGS])
new_ids = tokenizer.convert_tokens_to_ids(TAGS)


def encode(example: dict[str, list[dict[str, str]]]) -> dict[str, list[int]]:
    if any(message["content"] is None for message in example["messages"]):
        parser.error(f"A message's content is missing or null: {example['messages']}")
    if all(message["role"] != "assistant" for message in example["messages"]):
        parser.error(f'No message has the role "assistant": {example["messages"]}')
    turns = [f"{TAGS[m['role'] == 'assistant']} {m['content']}" for m in example["messages"]]
    ids = [*tokenizer.encode("\n".join(turns)), tokenizer.eos_token_id]
    return {"input_ids": ids, "labels": ids}


dialogues = load_dataset("json", data_files=options.data, split="train").map(encode)
dataset = dialogues.filter(lambda example: len(example["input_ids"]) <= options.max_length)
print(f"{len(dataset)} of {len(dialogues)} dialogues fit in --max-length.")
if len(dataset) == 0:
    parser.error("Nothing to train on. Raise --max-length.")

hf.set_seed(0)
loading = {"dtype": torch.float32, "use_kernels": False}  # Kernels are a download, on a GPU.
model = hf.AutoModelForCausalLM.from_pretrained(options.model, **loading)
if max(new_ids) >= len(model.get_input_embeddings().weight):  # Spare rows are used first.
    model.resize_token_embeddings(max(new_ids) + 1, mean_resizing=False)
embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
ends = [embedding] if head.weight is embedding.weight else [embedding, head]
for matrix in (layer.weight.data for layer in ends):
    matrix[new_ids] = torch.stack([matrix[ids].mean(dim=0) for ids in pieces])
rows = {name: new_ids for name, layer in model.named_modules() if layer in ends}
lora = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", trainable_token_indices=rows)
tuned = get_peft_model(model, lora)

args = hf.TrainingArguments(
    str(options.out),
    max_steps=options.steps,
    learning_rate=options.learning_rate,
    per_device_train_batch_size=2,
    logging_steps=10,
    save_strategy="no",
    report_to="none",
)
hf.Trainer(tuned, args, hf.DataCollatorForSeq2Seq(tokenizer), dataset).train()
model = tuned.merge_and_unload().eval()  # A merged model loads with no resize, and without PEFT.
model.generation_config.eos_token_id = [tokenizer.eos_token_id, new_ids[0]]  # Stop at <human>: too.
model.generation_config.pad_token_id = tokenizer.pad_token_id
model.save_pretrained(options.out)
tokenizer.save_pretrained(options.out)

prompt = tokenizer(f"{TAGS[0]} {dataset[0]['messages'][0]['content']}\n", return_tensors="pt")
print(tokenizer.decode(model.generate(**prompt.to(model.device), max_new_tokens=40)[0]))
