"""The imports that the fork server makes once for every case."""

import gc
import importlib

import deepspeed
import torch

import tiny

# Building it needs a compiler, and gloo does the same job.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# transformers 4 resumes DDP on a CPU onto the device "cpu:0", which torch.load does not know.
torch.serialization.register_package(99, lambda _: None, lambda storage, tag: storage if tag == "cpu:0" else None)
for name in (
    "peft",
    "pytest",
    "hf_freeze.trainer.callbacks",
    "torch.distributed.checkpoint",
    "torch._inductor.compile_fx",
):
    importlib.import_module(name)
for kind in ("llama", "qwen2", "mixtral"):
    importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
tiny.config()
# accelerate and DeepSpeed collect garbage many times in a run; this keeps the imports out of it.
gc.freeze()
