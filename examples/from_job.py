"""A plain Trainer that takes the job which `hf-freeze plan MODEL --for trainer --write job.yaml` writes.

hf-freeze run examples/from_job.py job.yaml

It trains on the "text" column of a data set, and needs the datasets library.
"""

import sys
from dataclasses import dataclass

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
    dataset_name: str
    block_size: int
    dtype: str = "auto"
    load_in_4bit: bool = False
    use_peft: bool = False
    lora_r: int = 16
    lora_alpha: int = 32
    lora_dropout: float = 0.0
    lora_target_modules: list[str] | None = None


job, args = HfArgumentParser((Job, TrainingArguments)).parse_yaml_file(sys.argv[1])
loading = {"dtype": job.dtype}
if job.load_in_4bit:
    loading["quantization_config"] = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=job.dtype
    )
model = AutoModelForCausalLM.from_pretrained(job.model_name_or_path, **loading)
if job.use_peft:
    from peft import LoraConfig, get_peft_model

    targets = "all-linear" if job.lora_target_modules == ["all-linear"] else job.lora_target_modules
    lora = dict(r=job.lora_r, lora_alpha=job.lora_alpha, lora_dropout=job.lora_dropout, target_modules=targets)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **lora))

tokenizer = AutoTokenizer.from_pretrained(job.model_name_or_path)
tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token


def tokenize(row):
    ids = tokenizer(row["text"] + tokenizer.eos_token, truncation=True, max_length=job.block_size)["input_ids"]
    return {"input_ids": ids, "labels": ids}


texts = load_dataset(job.dataset_name, split="train")
data = texts.map(tokenize, remove_columns=texts.column_names)
trainer = Trainer(model, args, DataCollatorForSeq2Seq(tokenizer), data, processing_class=tokenizer)
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
