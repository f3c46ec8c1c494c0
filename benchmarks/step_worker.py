"""One variant of benchmarks/steps.py. It takes a step only when told to, so that the variants can take turns."""

import json
import os
import resource
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from live_bytes import allocations

GPU = torch.cuda.is_available()
FLOPS = {torch.ops.aten._grouped_mm: lambda left, right, *_, **__: 2 * torch.Size(left).numel() * right[-1]}


class Turns(transformers.TrainerCallback):
    """Reads what to measure ("time", "flops", "memory", "save" or "stop"), and answers when the step is over."""

    def __init__(self, answers):
        self.answers, self.result, self.seen_files = answers, {}, set()

    def answer(self):
        print(json.dumps(self.result), file=self.answers, flush=True)

    def on_step_begin(self, args, state, control, **_):
        self.answer()
        self.task, self.measuring = sys.stdin.readline().strip(), ExitStack()
        if self.task in ("stop", ""):
            sys.exit(0)
        if self.task == "flops":
            self.meter = self.measuring.enter_context(FlopCounterMode(display=False, custom_mapping=FLOPS))
        if self.task == "memory":
            self.meter = self.measuring.enter_context(allocations())
        self.started = time.perf_counter()

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        in_layers = (weight for name, weight in model.named_parameters() if ".layers." in name)
        self.learns = any(weight.grad is not None for weight in in_layers)

    def on_step_end(self, args, state, control, model, optimizer, **_):
        if GPU:
            torch.cuda.synchronize()
        self.result = {"time": time.perf_counter() - self.started, "learns": self.learns}
        self.result["trainable"] = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
        self.result["rss"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        self.measuring.close()
        if self.task == "flops":
            self.result["flops"] = self.meter.get_total_flops()
        if self.task == "memory":
            states = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
            self.result["memory"] = self.meter.peak + sum(tensor.nbytes for tensor in [*model.parameters(), *states])
        control.should_save = self.task == "save"

    def on_save(self, args, state, control, **_):
        files = {path.stat().st_ino: path.stat().st_size for path in Path(args.output_dir).rglob("*") if path.is_file()}
        self.result["save"] = sum(size for inode, size in files.items() if inode not in self.seen_files)
        self.seen_files.update(files)


def llamafactory_trainer(job, settings, depth, **parts):
    from llamafactory.hparams import get_train_args
    from llamafactory.model import load_model, load_tokenizer
    from llamafactory.train.sft.trainer import CustomSeq2SeqTrainer

    own = dict(model_name_or_path=job["model"], stage="sft", do_train=True, dataset="unused", finetuning_type="freeze")
    own |= dict(freeze_trainable_layers=depth - job["n"], freeze_extra_modules=None if job["tied"] else "lm_head")
    model_args, _, arguments, tuning, _ = get_train_args({**settings, **own, "report_to": "none"})
    tokenizer = load_tokenizer(model_args)["tokenizer"]
    model = load_model(tokenizer, model_args, tuning, is_trainable=True)
    model.model.norm.requires_grad_(True)  # Naming "norm" to it would thaw every layer's norms too.
    parts["data_collator"] = transformers.default_data_collator
    return CustomSeq2SeqTrainer(
        model=model, args=arguments, finetuning_args=tuning, tokenizer=None, processor=None, **parts
    )


def trainer_for(job, turns):
    variant, n = job["variant"], job["n"]
    config = transformers.AutoConfig.from_pretrained(job["model"])
    ids = torch.randint(config.vocab_size, (job["samples"], job["seq_len"]), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in ids]
    settings = dict(output_dir=job["folder"], max_steps=10**6, per_device_train_batch_size=1, use_cpu=not GPU)
    settings |= dict(save_strategy="no", logging_strategy="no", disable_tqdm=True, learning_rate=1e-5)
    if variant == "LLaMA-Factory":
        return llamafactory_trainer(job, settings, config.num_hidden_layers, train_dataset=data, callbacks=[turns])
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    callbacks = [turns]
    if variant in ("layers only", "layers and embeddings", "bare cut"):
        model.model.layers[:n].requires_grad_(False)
        model.model.embed_tokens.requires_grad_(variant == "layers only")
    elif variant == "LoRA":
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, target_modules=["q_proj", "k_proj", "v_proj", "o_proj"]))
        model.enable_input_require_grads()
    elif variant != "full":
        from hf_freeze import FreezeTopN

        cache = {"cache_dir": f"{job['folder']}-cache"} if "cache" in variant else {}
        callbacks.insert(0, FreezeTopN(n, slim_checkpoints=True, **cache))
    if variant == "bare cut":
        # The least that a step can cost: nothing asks for a gradient below the first trainable layer.
        model.gradient_checkpointing_enable({"use_reentrant": False})
        if hasattr(model, "_require_grads_hook"):
            model.disable_input_require_grads()
    arguments = transformers.TrainingArguments(**settings, report_to=[], gradient_checkpointing=variant != "bare cut")
    return transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    trainer_for(json.loads(sys.argv[1]), Turns(answers)).train()
