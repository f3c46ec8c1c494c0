"""A plain Trainer that takes the job which `hf-freeze plan MODEL --for trainer --write job.yaml` writes.

hf-freeze run examples/from_job.py job.yaml

It trains on texts, on the completions of prompts, or on the answers in chats.
"""

import sys
from dataclasses import dataclass
from pathlib import Path

from datasets import load_dataset
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    DataCollatorForSeq2Seq,
    HfArgumentParser,
    Trainer,
    TrainingArguments,
)


@dataclass
class Job:
    model_name_or_path: str
    block_size: int
    dataset_name: str | None = None
    dataset_config_name: str | None = None
    train_file: str | None = None
    validation_split_percentage: float = 0
    chat_template_path: str | None = None
    dtype: str = "auto"
    load_in_4bit: bool = False
    bnb_4bit_quant_storage: str = "uint8"
    use_bnb_nested_quant: bool = False
    use_peft: bool = False
    lora_r: int = 16
    lora_alpha: int = 32
    lora_dropout: float = 0.0
    lora_target_modules: list[str] | None = None
    lora_modules_to_save: list[str] | None = None


job, args = HfArgumentParser((Job, TrainingArguments)).parse_yaml_file(sys.argv[1])
loading = {"dtype": job.dtype}
if job.load_in_4bit:
    loading["quantization_config"] = BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=job.dtype,
        bnb_4bit_quant_storage=job.bnb_4bit_quant_storage,
        bnb_4bit_use_double_quant=job.use_bnb_nested_quant,
    )
model = AutoModelForCausalLM.from_pretrained(job.model_name_or_path, **loading)
if job.use_peft:
    from peft import LoraConfig, get_peft_model

    targets = "all-linear" if job.lora_target_modules == ["all-linear"] else job.lora_target_modules
    lora = dict(r=job.lora_r, lora_alpha=job.lora_alpha, lora_dropout=job.lora_dropout, target_modules=targets)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", modules_to_save=job.lora_modules_to_save, **lora))

tokenizer = AutoTokenizer.from_pretrained(job.model_name_or_path)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
if job.chat_template_path:
    tokenizer.chat_template = Path(job.chat_template_path).read_text("utf-8")


def ids_of_chat(messages, **options):
    text = tokenizer.apply_chat_template(messages, tokenize=False, **options)
    return tokenizer(text, add_special_tokens=False)["input_ids"]


def tokenize(row):
    if "messages" in row:
        messages = row["messages"]
        ids = ids_of_chat(messages)
        labels = [-100] * len(ids)
        for turn in (turn for turn, message in enumerate(messages) if message["role"] == "assistant"):
            start, end = ids_of_chat(messages[:turn], add_generation_prompt=True), ids_of_chat(messages[: turn + 1])
            labels[len(start) : len(end)] = ids[len(start) : len(end)]
    else:
        prompt, answer = (row["prompt"], row["completion"]) if "completion" in row else ("", row["text"])
        ids = tokenizer(prompt + answer + tokenizer.eos_token)["input_ids"]
        unscored = len(tokenizer(prompt)["input_ids"])
        labels = [-100] * unscored + ids[unscored:]
    return {"input_ids": ids, "labels": labels, "is_text": "text" in row}


def in_blocks(rows):
    """A long text is split, and anything else is cut."""
    blocks = {"input_ids": [], "labels": []}
    for ids, labels, is_text in zip(rows["input_ids"], rows["labels"], rows["is_text"], strict=True):
        for start in range(0, len(ids) - 1 if is_text else 1, job.block_size):
            blocks["input_ids"].append(ids[start : start + job.block_size])
            blocks["labels"].append(labels[start : start + job.block_size])
    return blocks


if job.train_file:
    builder = "parquet" if job.train_file.endswith(".parquet") else "json"
    rows = load_dataset(builder, data_files=job.train_file, split="train")
else:
    rows = load_dataset(job.dataset_name, job.dataset_config_name, split="train")
data = rows.map(tokenize, remove_columns=rows.column_names).map(in_blocks, batched=True, remove_columns="is_text")
held_out = None
if job.validation_split_percentage:
    data, held_out = data.train_test_split(job.validation_split_percentage / 100, seed=args.seed).values()
trainer = Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), data, held_out, processing_class=tokenizer)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
