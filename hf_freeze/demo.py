"""The demo's three fine-tunes. Each has a process of its own, so that its peak memory is its own."""

import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise
from pydoc_data.topics import topics
from typing import Any

from .findings import tell

MODEL = "HuggingFaceTB/SmolLM2-135M"
_STEPS, _BATCH_SIZE, _SEQ_LEN, _HELD_OUT = 24, 2, 128, 12
_RUNS = {"full": (0.0, 1), "frozen": (0.5, 1), "spaced": (0.25, 3)}  # the share frozen, and train_every
_PROMPT = 'The "with" statement is used to'


def compare(tiny: bool) -> dict[str, Any]:
    source = None if tiny else _download()
    runs = {}
    for name, freezing in _RUNS.items():
        tell(f"demo: the {name} fine-tune")
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
            runs[name] = process.submit(_fine_tune, source, *freezing).result()
    device = runs["full"]["device"]
    memory = "GPU tensors" if device == "cuda" else "whole process"
    model = MODEL if source else "A tiny random Llama"
    return {"model": model, "steps": _STEPS, "device": device, "memory": memory, **runs}


def _download() -> str | None:
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
        hf_hub_download(MODEL, "model.safetensors", local_files_only=True)
    except Exception as error:
        tell(f"demo: offline, or {MODEL} cannot be had ({type(error).__name__}); running --tiny instead")
        return None
    return str(folder)


def _load(source: str | None) -> tuple[Any, Any]:
    import torch
    import transformers

    if source:
        model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(source)
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 8, "num_attention_heads": 4}
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), bos_token_id=None, eos_token_id=1, **sizes)
    return transformers.LlamaForCausalLM(config), tokenizer


def _samples(tokenizer: Any) -> list[dict[str, list[int]]]:
    tokenizer.model_max_length = sys.maxsize
    text = "\n".join(dict.fromkeys(topics[name] for name in sorted(topics)))[:150_000]
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    blocks = [ids[start : start + _SEQ_LEN] for start in range(0, len(ids) - _SEQ_LEN, _SEQ_LEN)]
    random.Random(0).shuffle(blocks)
    return [{"input_ids": block, "labels": block} for block in blocks]


def _fine_tune(source: str | None, share: float, train_every: int) -> dict[str, Any]:
    import transformers

    from .checkpoints.verify import verify_checkpoint
    from .trainer.callbacks import FreezeTopN

    sys.stdout = sys.stderr  # Progress and logs stay apart from the result.
    transformers.set_seed(0)
    model, tokenizer = _load(source)
    samples, step_ends = _samples(tokenizer), []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            step_ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        settings = {f"per_device_{phase}_batch_size": _BATCH_SIZE for phase in ("train", "eval")}
        quiet = {"report_to": [], "dataloader_pin_memory": False, "disable_tqdm": not sys.stderr.isatty()}
        schedule = {"max_steps": _STEPS, "learning_rate": 2e-4 if source else 3e-3, "logging_steps": 8}
        arguments = transformers.TrainingArguments(folder, save_strategy="no", **settings, **quiet, **schedule)
        callbacks = [Clock(), FreezeTopN(share, train_every=train_every)] if share else [Clock()]
        data = {"train_dataset": samples[_HELD_OUT:], "eval_dataset": samples[:_HELD_OUT]}
        trainer = transformers.Trainer(model, arguments, callbacks=callbacks, **data)
        before = trainer.evaluate()["eval_loss"]
        trainer.train()
        result = {
            "device": arguments.device.type,
            "frozen_layers": int(model.config.num_hidden_layers * share),
            "train_every": train_every,
            "trainable_parameters": model.num_parameters(only_trainable=True),
            "peak_bytes": _peak_bytes(arguments.device.type),
            "step_seconds": statistics.median(later - earlier for earlier, later in pairwise(step_ends)),
            "loss_before": before,
            "loss_after": trainer.evaluate()["eval_loss"],
        }
        if share:
            trainer.save_model()
            result |= {"verdict": verify_checkpoint(folder).verdict, "sample": _generate(folder, tokenizer)}
    return result


def _peak_bytes(device: str) -> int:
    import psutil
    import torch

    if device == "cuda":
        return int(torch.cuda.max_memory_allocated())
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _generate(folder: str, tokenizer: Any) -> str:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    prompt = tokenizer(_PROMPT, return_tensors="pt", add_special_tokens=False)
    settings = {"max_new_tokens": 48, "repetition_penalty": 1.2, "pad_token_id": tokenizer.eos_token_id}
    return str(tokenizer.decode(model.generate(**prompt, **settings, use_cache=True)[0], skip_special_tokens=True))
