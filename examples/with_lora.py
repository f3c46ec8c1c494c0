"""LoRA on the last two layers only, with backward stopping there.    python examples/with_lora.py [MODEL]"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from hf_freeze import FreezeTopN
from sample_data import MODEL, documentation

name = sys.argv[1] if len(sys.argv) > 1 else MODEL
args = TrainingArguments("out/lora", num_train_epochs=1, learning_rate=1e-3, report_to=[])
adapters = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
model = get_peft_model(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), adapters)

trainer = Trainer(
    model, args, train_dataset=documentation(AutoTokenizer.from_pretrained(name)), callbacks=[FreezeTopN(-2)]
)
trainer.train()
trainer.save_model()
