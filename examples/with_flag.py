"""The one flag, on any engine.

python examples/with_flag.py --output_dir out/flag --freeze_top_layers 26
torchrun --nproc-per-node 8 examples/with_flag.py --output_dir out/flag --freeze_top_layers 26 \
    --bf16 --deepspeed examples/zero3.json --lr_scheduler_type cosine
"""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer

from hf_freeze import FreezeTrainingArguments
from sample_data import MODEL, documentation

parser = HfArgumentParser(FreezeTrainingArguments)
parser.add_argument("--model", default=MODEL)
# The arguments come first, so that ZeRO-3 can partition the model while it loads.
args, own = parser.parse_args_into_dataclasses()
model = AutoModelForCausalLM.from_pretrained(own.model, dtype=torch.float32)

trainer = Trainer(model, args, train_dataset=documentation(AutoTokenizer.from_pretrained(own.model)))
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
