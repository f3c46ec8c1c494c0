"""The slow imports and set-up of a test's child process. On a CPU the fork server does them once, for all tests."""

import gc
import importlib
import importlib.util

import torch

from helpers import tiny


def _restore_on_cpu(storage, location):
    """Keep on the CPU a storage that torch.load is asked to put on "cpu:0". None leaves it to torch."""
    return storage if location == "cpu:0" else None


if importlib.util.find_spec("deepspeed"):
    # Building its shared-memory operator needs a compiler, and gloo does the same job.
    importlib.import_module("deepspeed").ops.__compatible_ops__["deepspeed_shm_comm"] = False
if importlib.util.find_spec("peft"):
    importlib.import_module("peft")
# transformers 4 resumes DDP on a CPU onto the device "cpu:0", which torch.load does not know.
torch.serialization.register_package(priority=99, tagger=lambda _: None, deserializer=_restore_on_cpu)
for name in ("pytest", "hf_freeze.trainer.callbacks", "torch.distributed.checkpoint", "torch._inductor.compile_fx"):
    importlib.import_module(name)
for kind in ("llama", "qwen2", "mixtral"):
    importlib.import_module(f"transformers.models.{kind}.modeling_{kind}")
tiny.config()  # for the imports that the first config sets off
# accelerate and DeepSpeed collect garbage many times in a run; this keeps the imports out of it.
gc.freeze()
