"""The host's bytes for each parameter that trains there: streamed, and under ZeRO-3's offload.

python benchmarks/host_bytes.py

Each way trains a random bf16 model of two depths, saves, resumes and loads its best checkpoint. The figure is the
growth of the process's peak over the growth of the model, so that the imports drop out. It needs Linux and 12 GB.

Our runs use the simulated card, whose memory is left out. ZeRO runs on the CPU, so its figure includes what a GPU would
hold, and torch's AdamW in place of DeepSpeed's own.
"""

import os
import tempfile
import threading
from pathlib import Path

from on_a_card import GPU, in_a_process, main_or_job

# isort: split
import psutil
import torch
import transformers

from hf_freeze import FreezeTopN

DEPTHS = 8, 24
WAYS = {"streamed, AdamW": "adamw_torch_fused", "streamed, 8-bit AdamW": "adamw_bnb_8bit", "ZeRO-3's offload": None}
ON_CPU = {"device": "cpu"}
ZERO = {
    "zero_optimization": dict(stage=3, offload_optimizer=ON_CPU, offload_param=ON_CPU, sub_group_size=2**24)
    | dict(stage3_gather_16bit_weights_on_model_save=True, reduce_bucket_size="auto"),
    "zero_force_ds_cpu_optimizer": False,
    **dict.fromkeys(("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto"),
    "bf16": {"enabled": True},
}


def write_model(folder, depth):
    """Return its number of parameters."""
    sizes = dict(hidden_size=1024, intermediate_size=2816, num_attention_heads=8, vocab_size=256)
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=depth)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model.num_parameters()


def own_bytes():
    """What cannot be evicted, without a simulated card's memory."""
    on_card = torch.cuda.memory_allocated() if torch.cuda.is_available() and not GPU else 0
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared - max(on_card, torch.cuda.memory_allocated() if on_card else 0)


def peak(folder, optim, resumes):
    """Train for a step, and return the highest level of `own_bytes` that lasts for 10 ms."""

    def watch():
        while not has_ended.wait(0.002):
            samples.append(own_bytes())

    settings = dict(max_steps=3 if resumes else 2, per_device_train_batch_size=1, gradient_accumulation_steps=2)
    settings |= dict(bf16=True, gradient_checkpointing=True, save_steps=2, eval_strategy="steps", eval_steps=2)
    settings |= dict(load_best_model_at_end=True, report_to=[], use_cpu=not torch.cuda.is_available())
    if optim is None:
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it needs a compiler
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="29517")
    way = dict(optim=optim) if optim else dict(deepspeed=ZERO)
    arguments = transformers.TrainingArguments(f"{folder}-{optim}", **settings, **way)
    if optim is None:
        deepspeed.init_distributed("nccl" if GPU else "gloo")
    samples, has_ended = [], threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (8, 4))]
    callbacks = [FreezeTopN(0, stream_weights=True, gpu_memory="600MB")] if optim else []
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:1], callbacks=callbacks)
    trainer.train(resume_from_checkpoint=resumes or None)
    has_ended.set()
    return max(min(samples[start : start + 5]) for start in range(len(samples)))


def main():
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or what the simulated card has freed would count
    print("| Way | Bytes a parameter | In a resumed run |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        folders = [str(Path(root, str(depth))) for depth in DEPTHS]
        small, large = map(write_model, folders, DEPTHS)
        for name, optim in WAYS.items():
            figures = []
            for resumes in (False, True):
                job = dict(on_card=GPU or optim is not None, optim=optim, resumes=resumes)
                low, high = (in_a_process(peak, folder=folder, **job) for folder in folders)
                figures.append(f"{(high - low) / (large - small):.2f}")
            print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main_or_job(main)
