"""What a process for a case needs first. On a CPU the fork server imports it, once for every case."""

import gc
import importlib
import importlib.util

import torch

from helpers import tiny

if importlib.util.find_spec("deepspeed"):
    # Building it needs a compiler, and gloo does the same job.
    importlib.import_module("deepspeed").ops.__compatible_ops__["deepspeed_shm_comm"] = False
if importlib.util.find_spec("peft"):
    importlib.import_module("peft")
# transformers 4 resumes DDP on a CPU onto the device "cpu:0", which torch.load does not know.
torch.serialization.register_package(99, lambda _: None, lambda storage, tag: storage if tag == "cpu:0" else None)
for name in ("pytest", "hf_freeze.trainer.callbacks", "torch.distributed.checkpoint", "torch._inductor.compile_fx"):
    importlib.import_module(name)
for kind in ("llama", "qwen2", "mixtral"):
    importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
tiny.config()
# accelerate and DeepSpeed collect garbage many times in a run; this keeps the imports out of it.
gc.freeze()
