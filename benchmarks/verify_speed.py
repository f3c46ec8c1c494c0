"""verify_checkpoint beside a plain read and a torch.isfinite loop, from the page cache.

python benchmarks/verify_speed.py [--gigabytes 4]
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from safetensors import safe_open

from hf_freeze import verify_checkpoint

LAYER = dict(hidden_size=2048, intermediate_size=8192, num_attention_heads=16)
LAYER_BYTES = 2 * (4 * 2048**2 + 3 * 2048 * 8192)


def write_model(folder, gigabytes):
    config = transformers.LlamaConfig(**LAYER, num_hidden_layers=max(1, round(gigabytes * 1e9 / LAYER_BYTES)))
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    noise = (torch.randn(2048 * 32000) * 0.02).bfloat16()
    state = {name: noise[: weight.numel()].view(weight.shape).clone() for name, weight in model.state_dict().items()}
    model.save_pretrained(folder, state_dict=state, max_shard_size="1TB")


def plain_read(folder):
    buffer = bytearray(2**20)
    with open(Path(folder, "model.safetensors"), "rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def isfinite_loop(folder):
    with safe_open(Path(folder, "model.safetensors"), "pt") as file:
        assert all(torch.isfinite(file.get_tensor(key)).all() for key in file.offset_keys())


def verify(folder):
    report = verify_checkpoint(folder)
    assert report.verdict == "ok" and not report.unchecked


def high_water_mark():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def measure(folder):
    torch.set_num_threads(1)
    transformers.LlamaForCausalLM  # noqa: B018 - part of the imports
    imports = high_water_mark()
    verify(folder)
    memory, seconds = high_water_mark() - imports, {}
    for job in (plain_read, verify, isfinite_loop) * 3:
        started = time.perf_counter()
        job(folder)
        seconds[job.__name__] = min(seconds.get(job.__name__, 1e9), time.perf_counter() - started)
    return memory, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        return print(json.dumps(measure(options.measure)))
    with tempfile.TemporaryDirectory() as folder:
        write_model(folder, options.gigabytes)
        gigabytes = Path(folder, "model.safetensors").stat().st_size / 1e9
        # In a new process, whose peak memory does not include writing the model.
        output = subprocess.check_output([sys.executable, __file__, "--measure", folder], text=True)
    memory, seconds = json.loads(output.splitlines()[-1])
    print(f"{gigabytes:.1f} GB in bf16; verify took {memory / 1e6:.0f} MB above the imports. Best of three:")
    for name, taken in seconds.items():
        print(f"{name:14}{gigabytes / taken:6.2f} GB/s   verify is {taken / seconds['verify']:.2f} times as fast")
    return None


if __name__ == "__main__":
    main()
