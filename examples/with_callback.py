"""The one line.    python examples/with_callback.py [MODEL]"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from hf_freeze import FreezeTopN
from sample_data import MODEL, documentation

name = sys.argv[1] if len(sys.argv) > 1 else MODEL
args = TrainingArguments("out/callback", num_train_epochs=1, per_device_train_batch_size=4, report_to=[])
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
data = documentation(AutoTokenizer.from_pretrained(name))

trainer = Trainer(model, args, train_dataset=data, callbacks=[FreezeTopN(0.5)])
trainer.train()
trainer.save_model()
