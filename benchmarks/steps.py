"""Step time, FLOPs, peak memory and checkpoint size against the other ways to freeze.

    python benchmarks/steps.py --llamafactory PATH/TO/ITS/python

Each variant is a real Trainer in a process of its own, with gradient checkpointing. They take one step each in turn, so
that a slow moment of the machine falls on all of them. A GPU is used if there is one.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

SMALL = "HuggingFaceTB/SmolLM2-135M"
OURS, CACHED, PEER, BARE = "hf_freeze", "hf_freeze, cached", "LLaMA-Factory", "bare cut"
# Far enough behind for a few steps to tell.
SLOW = ("full", "layers only", "layers and embeddings", "LoRA")


def prepare(name, folder):
    if name == "moe":
        sizes = dict(hidden_size=384, intermediate_size=768, num_hidden_layers=16, num_attention_heads=6)
        model = transformers.MixtralForCausalLM(
            transformers.MixtralConfig(**sizes, num_key_value_heads=2, vocab_size=8000)
        )
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMALL).save_pretrained(folder)
    return model.config


class Worker:
    def __init__(self, python, job):
        self.log, self.results = Path(job["folder"] + ".log"), []
        line = [python, str(Path(__file__).with_name("step_worker.py")), json.dumps(job)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)

    def read(self):
        answer = self.process.stdout.readline()
        if not answer:
            raise SystemExit(self.log.read_text()[-3000:])
        return json.loads(answer)

    def step(self, task, epoch):
        print(task, file=self.process.stdin, flush=True)
        self.results.append({**self.read(), "task": task, "epoch": epoch})

    def values(self, task, epoch=None):
        return [r[task] for r in self.results if r["task"] == task and epoch in (None, r["epoch"])]

    def stop(self):
        self.process.communicate("stop\n")


def take_turns(variants, options, **job):
    """Two epochs, and then two saves."""
    with tempfile.TemporaryDirectory() as folder:
        job = {"seq_len": options.seq_len, "samples": options.samples, **job}
        pythons = {variant: options.llamafactory if variant == PEER else sys.executable for variant in variants}
        workers = {v: Worker(pythons[v], {**job, "variant": v, "folder": f"{folder}/{v}"}) for v in variants}
        for worker in workers.values():
            worker.read()
        # An epoch's first steps are not timed: they make the optimizer's state, or check the cache.
        epoch = [*["warm-up"] * 3, "flops", "memory", *["time"] * (job["samples"] - 5)]
        for index, task in enumerate([*epoch, *epoch, "save", "save"]):
            shift = index % len(variants)
            for variant in variants[shift:] + variants[:shift]:
                if variant not in SLOW or 2 <= index < 5 + options.slow_steps or task == "save":
                    workers[variant].step(task, index // len(epoch))
        for worker in workers.values():
            worker.stop()
    return workers


def ratio(slower, faster, epoch=None):
    """The median over turns, each a pair of steps taken within seconds of each other."""
    return statistics.median(
        a / b for a, b in zip(slower.values("time", epoch), faster.values("time", epoch), strict=False)
    )


def report(workers):
    print("| Variant | Trainable | Step | GFLOP | Peak tensors | New bytes a checkpoint |\n|---|---|---|---|---|---|")
    for variant, worker in workers.items():
        epoch, last = int(variant == CACHED) if variant in (CACHED, *SLOW) else None, worker.results[-1]
        print(
            f"| {variant}{'' if last['learns'] else ' (no layer learns)'} | {last['trainable'] / 1e6:.1f} M | "
            f"{statistics.median(worker.values('time', epoch)):.2f} s | {worker.values('flops')[-1] / 1e9:.1f} | "
            f"{worker.values('memory')[-1] / 2**20:,.0f} MiB | {worker.values('save')[-1] / 2**20:,.0f} MiB |"
        )
    ours, cached, bare = workers[OURS], workers[CACHED], workers[BARE]
    figures = {
        "FLOPs against the bare cut": ours.values("flops")[-1] / bare.values("flops")[-1],
        "step time against the bare cut": ratio(ours, bare),
        "times as fast as layers only": ratio(workers["layers only"], ours),
        "step time while filling the cache, against uncached": ratio(cached, ours, 0),
        "new bytes a checkpoint against Trainer's own": ours.values("save")[-1] / bare.values("save")[-1],
    }
    if PEER in workers:
        assert workers[PEER].results[-1]["trainable"] == ours.results[-1]["trainable"]
        figures["step time against LLaMA-Factory"] = ratio(ours, workers[PEER])
        figures["memory against LLaMA-Factory"] = ours.values("memory")[-1] / workers[PEER].values("memory")[-1]
        figures["cached, times as fast as LLaMA-Factory"] = ratio(workers[PEER], cached, 1)
    print("", *(f"- {name}: {value:.3f}" for name, value in figures.items()), "", sep="\n", flush=True)


def scaling(options, **job):
    print("| Samples | Filling epoch | Cached epoch | Peak process memory |\n|---|---|---|---|")
    for samples in (options.samples, 10 * options.samples):
        worker = take_turns([CACHED], options, **job, samples=samples)[CACHED]
        fill, hit = (statistics.mean(worker.values("time", epoch)) * samples for epoch in (0, 1))
        print(f"| {samples} | {fill:.1f} s | {hit:.1f} s | {worker.results[-3]['rss'] / 2**20:,.0f} MiB |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llamafactory", help="the python of an environment with llamafactory; left out without it")
    parser.add_argument("--models", nargs="+", default=["smollm2", "moe"], choices=["smollm2", "moe"])
    parser.add_argument("--shares", nargs="+", type=float, default=[7 / 8, 1 / 2])
    parser.add_argument("--seq_len", type=int, default=256)
    parser.add_argument("--samples", type=int, default=14)
    parser.add_argument("--slow_steps", type=int, default=4, help="timed steps of the variants that are far behind")
    parser.add_argument("--scaling", action="store_true", help="only the cache, at one and ten times the samples")
    options = parser.parse_args()
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else f"{torch.get_num_threads()} CPU threads"
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            config = prepare(name, folder)
            for share in options.shares:
                job = dict(model=folder, n=int(config.num_hidden_layers * share), tied=config.tie_word_embeddings)
                print(f"{name}, {job['n']} of {config.num_hidden_layers} frozen, on {device}\n")
                if options.scaling:
                    scaling(options, **job)
                else:
                    report(
                        take_turns([*SLOW, BARE, *[PEER] * bool(options.llamafactory), OURS, CACHED], options, **job)
                    )


if __name__ == "__main__":
    main()
