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
from typing import TYPE_CHECKING, Any, NamedTuple

from .findings import tell

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

MODEL = "HuggingFaceTB/SmolLM2-135M"
_STEPS = 24
_BATCH_SIZE = 2
_SEQ_LEN = 128
_EVAL_SAMPLES = 12
_TEXT_CHARACTERS = 150_000
_PROMPT = 'The "with" statement is used to'


class _Freezing(NamedTuple):
    """What one of the fine-tunes freezes."""

    frozen_share: float  # of the layers; 0 trains the whole model, with a stock Trainer
    train_every: int


_RUNS = {"full": _Freezing(0.0, 1), "frozen": _Freezing(0.5, 1), "spaced": _Freezing(0.25, 3)}


def compare(tiny: bool) -> dict[str, Any]:
    """Run the three fine-tunes in turn, and return their measurements as `hf-freeze demo --json` prints them."""
    model_folder = None if tiny else _download()
    runs = {}
    for name, freezing in _RUNS.items():
        tell(f"demo: the {name} fine-tune")
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
            runs[name] = process.submit(_fine_tune, model_folder, freezing).result()
    device = runs["full"]["device"]
    memory = "GPU tensors" if device == "cuda" else "whole process"
    model = MODEL if model_folder else "A tiny random Llama"
    return {"model": model, "steps": _STEPS, "device": device, "memory": memory, **runs}


def _download() -> str | None:
    """Download the demo's model and return its folder, or None if that fails."""
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
        hf_hub_download(MODEL, "model.safetensors", local_files_only=True)  # raises if the cache lacks the weights
    except Exception as error:
        tell(f"demo: offline, or {MODEL} cannot be had ({type(error).__name__}); running --tiny instead")
        return None
    return str(folder)


def _load(model_folder: str | None) -> tuple["PreTrainedModel", "PreTrainedTokenizerBase"]:
    """The model and tokenizer in the folder. Without a folder, a tiny random Llama that reads bytes."""
    import torch
    import transformers

    if model_folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
        return model, transformers.AutoTokenizer.from_pretrained(model_folder)
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=8,
        num_attention_heads=4,
        bos_token_id=None,
        eos_token_id=1,
    )
    return transformers.LlamaForCausalLM(config), tokenizer


def _samples(tokenizer: "PreTrainedTokenizerBase") -> list[dict[str, list[int]]]:
    """Shuffled blocks of tokens from the documentation that comes with Python."""
    pages = [topics[name] for name in sorted(topics)]
    unique_pages = dict.fromkeys(pages)
    text = "\n".join(unique_pages)[:_TEXT_CHARACTERS]
    tokenizer.model_max_length = sys.maxsize  # or it warns that the text is too long for the model
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    blocks = [ids[start : start + _SEQ_LEN] for start in range(0, len(ids) - _SEQ_LEN, _SEQ_LEN)]
    random.Random(0).shuffle(blocks)
    return [{"input_ids": block, "labels": block} for block in blocks]


def _training_arguments(output_dir: str, is_pretrained: bool) -> "TrainingArguments":
    import transformers

    return transformers.TrainingArguments(
        output_dir,
        max_steps=_STEPS,
        learning_rate=2e-4 if is_pretrained else 3e-3,
        per_device_train_batch_size=_BATCH_SIZE,
        per_device_eval_batch_size=_BATCH_SIZE,
        save_strategy="no",
        logging_steps=8,
        report_to=[],
        dataloader_pin_memory=False,
        disable_tqdm=not sys.stderr.isatty(),
    )


def _fine_tune(model_folder: str | None, freezing: _Freezing) -> dict[str, Any]:
    """Run one fine-tune and return its measurements. A model with frozen layers is also saved, verified and sampled."""
    import transformers

    from .checkpoints.verifying.verify import verify_checkpoint
    from .trainer.callbacks import FreezeTopN

    sys.stdout = sys.stderr  # Progress and logs stay apart from the result.
    transformers.set_seed(0)
    model, tokenizer = _load(model_folder)
    samples = _samples(tokenizer)
    step_ends = []

    class StepTimer(transformers.TrainerCallback):
        """Records the time at which each step ends."""

        def on_step_end(self, *_: object, **__: object) -> None:
            step_ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as output_dir:
        arguments = _training_arguments(output_dir, is_pretrained=bool(model_folder))
        callbacks: list[transformers.TrainerCallback] = [StepTimer()]
        if freezing.frozen_share:
            callbacks.append(FreezeTopN(freezing.frozen_share, train_every=freezing.train_every))
        trainer = transformers.Trainer(
            model,
            arguments,
            callbacks=callbacks,
            train_dataset=samples[_EVAL_SAMPLES:],
            eval_dataset=samples[:_EVAL_SAMPLES],
        )
        loss_before = trainer.evaluate()["eval_loss"]
        trainer.train()
        step_seconds = [later - earlier for earlier, later in pairwise(step_ends)]
        result = {
            "device": arguments.device.type,
            "frozen_layers": int(model.config.num_hidden_layers * freezing.frozen_share),
            "train_every": freezing.train_every,
            "trainable_parameters": model.num_parameters(only_trainable=True),
            "peak_bytes": _peak_bytes(arguments.device.type),
            "step_seconds": statistics.median(step_seconds),
            "loss_before": loss_before,
            "loss_after": trainer.evaluate()["eval_loss"],
        }
        if freezing.frozen_share:
            trainer.save_model()
            result["verdict"] = verify_checkpoint(output_dir).verdict
            result["sample"] = _generate(output_dir, tokenizer)
    return result


def _peak_bytes(device: str) -> int:
    """The peak memory so far: of the tensors on a GPU, or else of this whole process."""
    import psutil
    import torch

    if device == "cuda":
        return int(torch.cuda.max_memory_allocated())
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024  # macOS counts bytes, and Linux KiB


def _generate(model_folder: str, tokenizer: "PreTrainedTokenizerBase") -> str:
    """Load a saved model, and return the prompt with its continuation."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder)
    prompt = tokenizer(_PROMPT, return_tensors="pt", add_special_tokens=False)
    sequences = model.generate(
        **prompt, max_new_tokens=48, repetition_penalty=1.2, pad_token_id=tokenizer.eos_token_id, use_cache=True
    )
    return str(tokenizer.decode(sequences[0], skip_special_tokens=True))
