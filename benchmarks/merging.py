"""The memory and the time of `hf-freeze export`, merging LoRA into a random bf16 model with Llama-3-8B's layers.

python benchmarks/merging.py [--folder ON/THE/DISK] [--layers 20]

Each command is a process of its own, so its figures include its imports. It starts with none of the model in the page
cache, and its time ends when the disk has all that it wrote. It needs about 40 GB of disk.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HIDDEN, INNER, VOCABULARY, RANK = 4096, 14336, 32000, 16
ATTENTION = {"q_proj": (HIDDEN, HIDDEN), "k_proj": (1024, HIDDEN), "v_proj": (1024, HIDDEN), "o_proj": (HIDDEN, HIDDEN)}
MLP = {"gate_proj": (INNER, HIDDEN), "up_proj": (INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
MATRICES = {f"self_attn.{name}": shape for name, shape in ATTENTION.items()}
MATRICES |= {f"mlp.{name}": shape for name, shape in MLP.items()}
# The targets and the alpha of each. The last one's update is so small that all of it is rounded stochastically.
ADAPTERS = {"attention": ([*ATTENTION], 8), "all-linear": ([*ATTENTION, *MLP], 8), "small": ([*ATTENTION, *MLP], 0.1)}
LAYERS_IN_A_SHARD = 10
WITH_PEFT = """
from peft import PeftModel
from transformers import AutoModelForCausalLM
base = AutoModelForCausalLM.from_pretrained("base", dtype="auto")
PeftModel.from_pretrained(base, "all-linear").merge_and_unload().save_pretrained("out", max_shard_size="5GB")
"""


def write_model_and_adapters(depth):
    import torch
    from peft import LoraConfig
    from safetensors.torch import save_file
    from transformers import LlamaConfig

    def random(*shape):
        return (0.02 * torch.randn(shape) + (len(shape) == 1)).bfloat16()

    sizes = dict(hidden_size=HIDDEN, intermediate_size=INNER, vocab_size=VOCABULARY, num_key_value_heads=8)
    config = LlamaConfig(**sizes, num_hidden_layers=depth, dtype="bfloat16", architectures=["LlamaForCausalLM"])
    config.save_pretrained("base")
    layer = {name: random(*shape) for name, shape in MATRICES.items()}
    layer |= {name: random(HIDDEN) for name in ("input_layernorm", "post_attention_layernorm")}
    ends = {"model.embed_tokens": (VOCABULARY, HIDDEN), "lm_head": (VOCABULARY, HIDDEN), "model.norm": (HIDDEN,)}
    weight_map = {}
    for first in range(0, depth, LAYERS_IN_A_SHARD):
        indices = range(first, min(depth, first + LAYERS_IN_A_SHARD))
        shard = {f"model.layers.{index}.{name}.weight": layer[name].clone() for index in indices for name in layer}
        if first == 0:
            shard |= {f"{name}.weight": random(*shape) for name, shape in ends.items()}
        save_file(shard, f"base/model-{first:03}.safetensors", {"format": "pt"})
        weight_map |= dict.fromkeys(shard, f"model-{first:03}.safetensors")
    Path("base/model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))

    for folder, (targets, alpha) in ADAPTERS.items():
        config = LoraConfig(r=RANK, lora_alpha=alpha, target_modules=targets, base_model_name_or_path="base")
        config.save_pretrained(folder)
        state = {}
        for index in range(depth):
            for name, (rows, columns) in MATRICES.items():
                if name.endswith(tuple(targets)):
                    stem = f"base_model.model.model.layers.{index}.{name}"
                    state[f"{stem}.lora_A.weight"] = random(RANK, columns).float()
                    state[f"{stem}.lora_B.weight"] = random(rows, RANK).float()
        save_file(state, f"{folder}/adapter_model.safetensors", {"format": "pt"})


def measure(command):
    """Run a command that writes the folder "out". Return its seconds, and its peak resident memory in GB."""
    shutil.rmtree("out", ignore_errors=True)
    os.sync()
    for path in Path("base").iterdir():
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    with open("log", "w") as log:
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=log, stderr=log).pid, 0)
    os.sync()
    if status:
        sys.exit(Path("log").read_text()[-3000:])
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def compare(depth, rounds, with_peft):
    # In another process, since a child starts with its parent's peak.
    subprocess.run([sys.executable, __file__, "--only_write", "--layers", str(depth)], check=True)
    print(f"{sum(path.stat().st_size for path in Path('base').iterdir()) / 1e9:.1f} GB, {depth} layers:")
    commands = {"cp": ["cp", "-r", "--reflink=never", "base", "out"]}
    for adapter in ADAPTERS:
        commands[f"export, {adapter}"] = [sys.executable, "-m", "hf_freeze", "export", adapter, "out"]
    if with_peft:
        commands["merge_and_unload, all-linear"] = [sys.executable, "-c", WITH_PEFT]
    results = [{name: measure(command) for name, command in commands.items()} for _ in range(rounds)]
    for name in commands:
        seconds = statistics.median(result[name][0] for result in results)
        ratios = sorted(result[name][0] / result["cp"][0] for result in results)
        peak = max(result[name][1] for result in results)
        against = f"{statistics.median(ratios):.2f} of cp ({ratios[0]:.2f} to {ratios[-1]:.2f})"
        print(f"  {name:30}{seconds:6.1f} s, {against}, {peak:.2f} GB", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder")
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only_write", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.only_write:
        write_model_and_adapters(options.layers)
        return
    for depth in (options.layers, 2 * options.layers):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            os.chdir(folder)
            compare(depth, options.rounds if depth == options.layers else 1, with_peft=depth == options.layers)
            os.chdir("..")


if __name__ == "__main__":
    main()
