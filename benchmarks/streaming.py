"""Streamed weights beside resident ones, accelerate's offload hooks and ZeRO-3's parameter offload.

python benchmarks/streaming.py [--only speed disk 70b]

Each variant is a real Trainer in a process of its own. A GPU is used if there is one; 70b needs one.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import weakref
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

from hf_freeze import FreezeTopN
from hf_freeze.schedule.sweep import Sweep
from hf_freeze.storage import link
from hf_freeze.storage.held_weights import HeldWeights

GPU = torch.cuda.is_available()
SHAPE_KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
SHAPES = {
    "small": (12, 512, 1536, 8, 8, 2000),
    "6 GB": (120, 1024, 2816, 16, 16, 2000),
    "8B": (32, 4096, 14336, 32, 8, 128256),
    "70B": (80, 8192, 28672, 64, 8, 128256),
}
RESIDENT, STREAMED, CACHED, HOOKS, ZERO = (
    "resident",
    "streamed",
    "streamed, cached epoch",
    "accelerate's offload",
    "ZeRO-3 offload",
)


def write_model(folder, shape, depth=None):
    """A file for each layer, so that it is never in memory whole."""
    dtype = torch.bfloat16 if GPU else torch.float32
    config = transformers.LlamaConfig(**dict(zip(SHAPE_KEYS, SHAPES[shape], strict=True)), use_cache=False, dtype=dtype)
    config.num_hidden_layers = depth or config.num_hidden_layers
    config.architectures = ["LlamaForCausalLM"]
    with torch.device("meta"):
        state = transformers.LlamaForCausalLM(config).state_dict()
    noise = (torch.randn(max(weight.numel() for weight in state.values())) * 0.02).to(dtype)
    homes = {name: f"model-{name.split('.')[2] if '.layers.' in name else 'rest'}.safetensors" for name in state}
    for home in dict.fromkeys(homes.values()):
        part = {name: weight for name, weight in state.items() if homes[name] == home}
        part = {name: noise[: w.numel()].view(w.shape) + (w.ndim == 1) for name, w in part.items()}
        save_file(part, Path(folder, home), {"format": "pt"})
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    config.save_pretrained(folder)
    return sum(weight.numel() for weight in state.values()) * dtype.itemsize


def now():
    if GPU:
        torch.cuda.current_stream().synchronize()
    return time.perf_counter()


class Meter(transformers.TrainerCallback):
    """The time and the bytes moved at each step's end, and the time in the prefix."""

    def __init__(self):
        self.marks, self.moved, self.prefix_seconds, self.visits, self.most_on_device = [], 0, 0.0, 0, 0

    def on_step_end(self, *_, model, **__):
        moved = HeldWeights.of(model).streamer.bytes_copied or self.moved
        self.marks.append((now(), moved, self.prefix_seconds, self.visits))

    def watch_streaming(self):
        allocate, visit, alive = link.Link.allocate, Sweep.run_forward, weakref.WeakSet()

        def counted(owner, n_bytes):
            alive.add((buffer := allocate(owner, n_bytes)).untyped_storage())
            self.most_on_device = max(self.most_on_device, sum(storage.nbytes() for storage in alive))
            return buffer

        def timed(*args, **kwargs):
            started = now()
            visit(*args, **kwargs)
            self.prefix_seconds, self.visits = self.prefix_seconds + now() - started, self.visits + 1

        link.Link.allocate, Sweep.run_forward = counted, timed

    def watch_layers(self, layers, loads_each_call):
        def enter(*_):
            self.entered = now()

        def leave(*_):
            self.prefix_seconds += now() - self.entered

        def count(layer, _):
            self.moved += sum(getattr(w, "ds_numel", w.numel()) * w.element_size() for w in layer.parameters())

        layers[0].register_forward_pre_hook(enter)
        layers[-1].register_forward_hook(leave)
        for layer in layers if loads_each_call else ():
            layer.register_forward_pre_hook(count)


def zero_arguments():
    import deepspeed

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="29581")
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    zero = {"stage": 3, "offload_param": {"device": "cpu", "pin_memory": GPU}, "reduce_bucket_size": 2**22}
    zero |= dict(stage3_prefetch_bucket_size=2**22, stage3_max_live_parameters=2**24, stage3_max_reuse_distance=0)
    return {
        "deepspeed": {"zero_optimization": zero, "train_micro_batch_size_per_gpu": "auto", "bf16": {"enabled": GPU}}
    }


def measure(folder, variant, steps, batch, seq_len, trained, lora=False, save=False, **options):
    meter, epochs = Meter(), 2 if variant == CACHED else 1
    settings = dict(num_train_epochs=epochs, per_device_train_batch_size=batch, save_strategy="no", report_to=[])
    settings |= dict(
        use_cpu=not GPU, bf16=GPU, gradient_checkpointing=True, **zero_arguments() if variant == ZERO else {}
    )
    arguments = transformers.TrainingArguments(f"{folder}/out", **settings)
    if variant == ZERO:
        sys.modules["deepspeed"].init_distributed("nccl" if GPU else "gloo")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    prefix = model.model.layers[:-trained]
    layer_bytes = sum(getattr(w, "ds_numel", w.numel()) * w.element_size() for w in prefix[0].parameters())
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    if variant == HOOKS:
        import accelerate

        for layer in prefix:
            accelerate.cpu_offload(layer.requires_grad_(False), arguments.device)
            layer._apply = lambda *_, layer=layer: layer  # or Trainer would try to move what is on the meta device
    options |= {"stream_weights": variant in (STREAMED, CACHED), "cache_dir": f"{folder}/cache" if epochs > 1 else None}
    meter.watch_streaming() if options["stream_weights"] else meter.watch_layers(prefix, variant != RESIDENT)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(2000, (steps * batch, seq_len))]
    trainer = transformers.Trainer(
        model, arguments, train_dataset=data, callbacks=[FreezeTopN(-trained, lint=False, **options), meter]
    )
    trainer.train()
    if save:
        trainer.save_model()
    # The first step warms up, and measures the link.
    first, last = meter.marks[steps - 1 if epochs > 1 else 0], meter.marks[-1]
    timed = steps if epochs > 1 else steps - 1
    seconds, moved, in_prefix, visits = (end - start for start, end in zip(first, last, strict=True))
    return dict(
        step=seconds / timed,
        prefix=in_prefix / timed,
        moved=moved / timed,
        passes=moved / layer_bytes / len(prefix),
        visits=visits,
        layers_on_device=meter.most_on_device / layer_bytes,
        peak=int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024,
        device_peak=torch.cuda.max_memory_allocated() if GPU else 0,
    )


def in_a_process(**job):
    done = subprocess.run([sys.executable, __file__, "--job", json.dumps(job)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{job['variant']} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def speed(folder, options):
    write_model(folder, "8B" if GPU else "small")
    job = dict(folder=folder, steps=65, batch=1, seq_len=2048 if GPU else 256, trained=2)
    rounds = [{v: in_a_process(variant=v, **job) for v in (RESIDENT, STREAMED)} for _ in range(options.rounds)]
    results = {v: {key: statistics.median(r[v][key] for r in rounds) for key in rounds[0][v]} for v in rounds[0]}
    results |= {variant: in_a_process(variant=variant, **job) for variant in (CACHED, HOOKS, ZERO)}
    print("| Variant | Step (s) | Against resident | Prefix (s) | MiB a step | Passes | Sweeps | Layers on device |")
    print("|---" * 8 + "|")
    for variant, r in results.items():
        on_device = f"{r['layers_on_device']:.1f}" if variant in (STREAMED, CACHED) else ""
        print(
            f"| {variant} | {r['step']:.3f} | {r['step'] / results[RESIDENT]['step']:.2f} | {r['prefix']:.3f} | "
            f"{r['moved'] / 2**20:.1f} | {r['passes']:.0f} | {r['visits']:.0f} | {on_device} |"
        )
    print("Streamed against resident, by round:", *(f"{r[STREAMED]['step'] / r[RESIDENT]['step']:.2f}" for r in rounds))


def disk(folder, _options):
    n_bytes = write_model(folder, "6 GB")
    print(f"| Samples | Peak process memory (GB), of a model of {n_bytes / 1e9:.1f} GB |\n|---|---|")
    for steps, save in ((3, False), (30, False), (3, True)):
        peak = in_a_process(folder=folder, variant=STREAMED, steps=steps, batch=1, seq_len=16, trained=2, save=save)[
            "peak"
        ]
        print(f"| {steps}{', and a save' * save} | {peak / 1e9:.2f} |")


def seventy_b(folder, _options):
    write_model(folder, "70B")
    r = in_a_process(
        folder=folder, variant=STREAMED, steps=13, batch=2, seq_len=2048, trained=8, lora=True, gpu_memory="24GB"
    )
    print(
        f"70B, LoRA on the last 8 layers: {4096 / r['step']:,.0f} tokens a second in {r['device_peak'] / 2**30:.1f} GiB"
    )


def main():
    parts = {"speed": speed, "disk": disk, "70b": seventy_b}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=["speed", "70b" if GPU else "disk"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", help="for the models: 7 GB, or with 70b 141 GB")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return print("\n" + json.dumps(measure(**options.job)))
    print(f"On {torch.cuda.get_device_name() if GPU else 'a CPU'}.")
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            parts[name](folder, options)
    return None


if __name__ == "__main__":
    main()
