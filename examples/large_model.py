"""A model larger than the GPU; docs/streaming.md has commands for 7B, 32B and 70B.

python examples/large_model.py --output_dir out/large --freeze_top_layers -2 --freeze_stream_weights
"""

from transformers import AutoModelForCausalLM, AutoTokenizer, HfArgumentParser, Trainer

from hf_freeze import FreezeTrainingArguments, lazy_weights
from sample_data import MODEL, documentation

parser = HfArgumentParser(FreezeTrainingArguments)
parser.add_argument("--model", default=MODEL)
parser.add_argument("--lora_rank", type=int)
args, own = parser.parse_args_into_dataclasses()
with lazy_weights():  # the weights stay in their files
    model = AutoModelForCausalLM.from_pretrained(own.model, dtype="auto")
if own.lora_rank:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=own.lora_rank, target_modules="all-linear", task_type="CAUSAL_LM"))

trainer = Trainer(model, args, train_dataset=documentation(AutoTokenizer.from_pretrained(own.model)))
trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
trainer.save_model()
