"""A mixture of experts that is streamed from its files: the host's memory, the start, and the disk.

python benchmarks/mixture.py [--only memory start disk trl]

The model is a random Mixtral in fp32, in the layout in which Mixtral is published. It needs 40 GB of disk, and Linux.

It has 0.5 GiB of room to pin. Memory is the process's peak from loading to a verified save, less imports and the card.
"""

import argparse
import ctypes
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from on_a_card import GPU, TESTS, card, in_a_process, main_or_job

# isort: split
import peft
import psutil
import torch
import transformers
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from helpers.tiny import byte_tokenizer
from hf_freeze import FreezeTopN, lazy_weights, verify_checkpoint
from hf_freeze.storage import host_memory
from hf_freeze.storage.held_weights import HeldWeights

HIDDEN, EXPERTS, VOCABULARY = 1024, 8, 2000
DEPTH, EXPERT_WIDTH = 32, 2560  # 8.4 GB
ROOM_TO_PIN = 2**29  # or a machine with more memory than the model would pin all of it
KEEPING_NO_LAYER = "600MB"


def write_mixture(folder, depth=DEPTH, expert_width=EXPERT_WIDTH):
    """Write a file for each layer, so that the model is never in memory whole. Returns the folder."""
    Path(folder).mkdir()
    sizes = dict(hidden_size=HIDDEN, intermediate_size=expert_width, num_hidden_layers=depth, vocab_size=VOCABULARY)
    config = transformers.MixtralConfig(**sizes, num_attention_heads=8, num_key_value_heads=2, dtype="float32")
    config.architectures = ["MixtralForCausalLM"]
    layer = {
        "input_layernorm": [HIDDEN],
        "post_attention_layernorm": [HIDDEN],
        "block_sparse_moe.gate": [EXPERTS, HIDDEN],
    }
    for name, rows in {"q": HIDDEN, "k": HIDDEN // 4, "v": HIDDEN // 4, "o": HIDDEN}.items():
        layer[f"self_attn.{name}_proj"] = [rows, HIDDEN]
    for expert in range(EXPERTS):
        for name, shape in {
            "w1": [expert_width, HIDDEN],
            "w2": [HIDDEN, expert_width],
            "w3": [expert_width, HIDDEN],
        }.items():
            layer[f"block_sparse_moe.experts.{expert}.{name}"] = shape

    def random_weights(shapes):
        return {name: torch.randn(shape) * 0.02 + (len(shape) == 1) for name, shape in shapes.items()}

    ends = {"model.embed_tokens": [VOCABULARY, HIDDEN], "lm_head": [VOCABULARY, HIDDEN], "model.norm": [HIDDEN]}
    of_each_layer, weight_map = random_weights(layer), {}
    files = {"ends": ("", random_weights(ends))} | {
        index: (f"model.layers.{index}.", of_each_layer) for index in range(depth)
    }
    for part, (prefix, weights) in files.items():
        tensors = {f"{prefix}{name}.weight": weight for name, weight in weights.items()}
        save_file(tensors, Path(folder, f"model-{part}.safetensors"), {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, f"model-{part}.safetensors")
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    config.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


def bytes_in(folder):
    return sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))


def streamed_trainer(folder, lora, *callbacks):
    """A Trainer for two steps of LoRA on the attention of every layer, or else of the last layer whole."""
    host_memory.room = lambda: ROOM_TO_PIN / host_memory.PINNABLE_SHARE
    with lazy_weights():
        model = AutoModelForCausalLM.from_pretrained(folder)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"]))
    settings = dict(max_steps=2, per_device_train_batch_size=1, gradient_checkpointing=True, optim="adafactor")
    arguments = TrainingArguments(f"{folder}-out", **settings, save_strategy="no", report_to=[])
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(VOCABULARY, (2, 16))]
    freezing = FreezeTopN(0 if lora else -1, stream_weights=True, gpu_memory=KEEPING_NO_LAYER if lora else None)
    return Trainer(model, arguments, train_dataset=data, callbacks=[freezing, *callbacks])


def peak_from_load_to_save(folder, lora):
    """The most resident bytes, sampled every 2 ms, without those of the imports and of a simulated card."""

    def own_bytes():
        before = torch.cuda.memory_allocated()
        resident = process.memory_info().rss
        return resident - (0 if GPU else max(before, torch.cuda.memory_allocated()))

    def watch():
        while not has_ended.wait(0.002):
            samples.append(own_bytes())

    transformers.MixtralForCausalLM  # noqa: B018 - this imports it
    process, has_ended = psutil.Process(), threading.Event()
    samples = [own_bytes()]
    threading.Thread(target=watch, daemon=True).start()
    trainer = streamed_trainer(folder, lora)
    trainer.train()
    trainer.save_model()
    assert verify_checkpoint(f"{folder}-out").verdict == "ok"
    has_ended.set()
    shutil.rmtree(f"{folder}-out")
    # A block that the card has just freed is resident for a moment longer, so a level counts if it lasts 5 samples.
    return max(min(samples[start : start + 5]) for start in range(len(samples))) - samples[0]


def seconds_to_first_step(folder):
    """From the start of from_pretrained. The second of two runs counts, since the first also imports."""

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            raise StopIteration

    for _ in range(2):
        started = time.perf_counter()
        try:
            streamed_trainer(folder, True, Clock()).train()
        except StopIteration:
            seconds = time.perf_counter() - started
    return seconds


def keep_freed_memory():
    """Make malloc reuse large blocks, as CUDA's allocator does. New pages for the simulated card come at 1 GB/s."""
    trim_threshold, mmap_max = -1, -4  # glibc's names for the two settings
    ctypes.CDLL(None).mallopt(mmap_max, 0)
    ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def reading_speeds(folder, rounds):
    """Bytes a second from a cold disk: of a plain sequential read, and of copying each layer to the card."""

    def when_cold(read):
        os.sync()
        for path in paths:
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        started = time.perf_counter()
        read()
        return sum(path.stat().st_size for path in paths) / (time.perf_counter() - started)

    def read_plainly():
        block = bytearray(2**24)
        for path in paths:
            with path.open("rb", buffering=0) as file:
                while file.readinto(block):
                    pass

    def read_by_streaming():
        held, layers = HeldWeights.of(model), list(model.base_model.model.model.layers)
        for index, layer in enumerate(layers):
            with held.streamer.lend(layer, then=layers[index + 1 :]):
                pass
        held.streamer.cancel_loans()

    if not GPU:
        keep_freed_memory()
    model = streamed_trainer(folder, lora=True).model
    paths = sorted(Path(folder).glob("model-[0-9]*.safetensors"))
    return [(when_cold(read_plainly), when_cold(read_by_streaming)) for _ in range(rounds)]


def memory(model, _options):
    print("| Model (GB) | Own peak with LoRA (GB) | With a whole layer, and a whole save |\n|---|---|---|")
    for folder in (model, write_mixture(f"{model}-deeper", depth=2 * DEPTH)):
        lora, whole = (in_a_process(peak_from_load_to_save, folder=folder, lora=way) for way in (True, False))
        print(f"| {bytes_in(folder) / 1e9:.1f} | {lora / 1e9:.2f} | {whole / 1e9:.2f} |")
    shutil.rmtree(f"{model}-deeper")


def start(model, _options):
    for folder in (write_mixture(f"{model}-narrower", expert_width=EXPERT_WIDTH // 16), model):
        seconds = in_a_process(seconds_to_first_step, folder=folder)
        print(f"A model of {bytes_in(folder) / 1e9:.1f} GB reaches its first step in {seconds:.2f} s.")


def disk(model, options):
    for place, on_card in {"the card": True, "the CPU": False}.items():
        speeds = in_a_process(reading_speeds, on_card, folder=model, rounds=options.rounds)
        ratio = statistics.median(streamed / plain for plain, streamed in speeds)
        rounds = ", ".join(f"{streamed / 1e9:.2f} against {plain / 1e9:.2f}" for plain, streamed in speeds)
        print(f"Streaming to {place} reads a cold disk at {ratio:.2f} of a plain read's speed (GB/s: {rounds}).")


def trl(model, _options):
    """Run `trl sft` on a card a quarter of the model's size."""
    data, quarter = Path(f"{model}-data"), bytes_in(model) // 4
    data.mkdir()
    (data / "train.jsonl").write_text("".join(json.dumps({"text": f"sample {index}"}) + "\n" for index in range(8)))
    job = f"run trl sft --model_name_or_path {model} --dataset_name {data} --output_dir {model}-out --report_to none"
    job += " --use_peft --lora_target_modules q_proj v_proj --bf16 false --max_steps 2 --per_device_train_batch_size 1"
    job += " --gradient_accumulation_steps 4 --freeze_top_layers 0 --freeze_stream_weights"
    job += f" --freeze_gpu_memory {quarter >> 20}MB"
    simulated = {card.CAPACITY_VARIABLE: str(quarter), "CUDA_VISIBLE_DEVICES": "0"}
    simulated["PYTHONPATH"] = os.pathsep.join([str(TESTS), str(TESTS / "helpers/card/startup")])
    environment = os.environ | ({} if GPU else simulated)
    done = subprocess.run(
        [sys.executable, "-m", "hf_freeze", *job.split()], env=environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    print(f"On a card of {quarter / 1e9:.1f} GB:", *(line for line in done.stderr.splitlines() if "finished" in line))


def main():
    parts = {"memory": memory, "start": start, "disk": disk, "trl": trl}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="for the models, on the disk to measure")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        model = write_mixture(f"{folder}/model")
        for name in options.only:
            parts[name](model, options)


if __name__ == "__main__":
    main_or_job(main)
