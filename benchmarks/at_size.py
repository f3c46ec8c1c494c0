"""Streamed runs at real size on the hollow card, beside the planner's prediction and accelerate's offload.

python benchmarks/at_size.py [--only 70b 7b-whole] [--steps 3] [--depth 8]

Every figure is simulated: see tests/helpers/card/hollow.py. Run it on a quiet machine; all of it takes an hour.

A streamed LoRA run has rank 16 on every layer, and 24 GB of VRAM. The 70B has adapters on all linear layers, and the
others on the attention. Whole layers train in bf16 with AdamW, and every step is clipped. The first step also reads and
pins the weights, and runs the control batch. accelerate's hooks copy from pageable memory for each micro-batch; they
are spared the disk.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from helpers.card import hollow

SEQ_LEN, RANK, GPU_GIB = 2048, 16, {"H100": 24, "4090": 23.6}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
SIZES = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads vocab_size".split()
QWEN = dict(head_dim=128, num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768)
SHAPES = {
    "70b": ("llama", (80, 8192, 28672, 64, 8, 128256), {}),
    "llama-7b": ("llama", (32, 4096, 11008, 32, 32, 32000), {}),
    "qwen-7b": ("qwen2", (28, 3584, 18944, 28, 4, 152064), {}),
    "30b": ("qwen3_moe", (48, 2048, 6144, 32, 4, 151936), QWEN),
    "8x22b": ("mixtral", (56, 6144, 16384, 48, 8, 32000), dict(num_local_experts=8, num_experts_per_tok=2)),
}
RUNS = {
    "70b": dict(card="H100", host_gib=256, accumulated=8, targets="all-linear"),
    "30b": dict(card="4090", host_gib=64, accumulated=16, targets=ATTENTION),
    "8x22b": dict(card="4090", host_gib=64, accumulated=24, targets=ATTENTION),
    # With no targets, whole layers train.
    "7b-whole": dict(shape="llama-7b", card="4090", host_gib=80, accumulated=16),
    "7b-lora": dict(shape="llama-7b", card="4090", host_gib=80, accumulated=16, targets="all-linear"),
    "7b-half": dict(shape="qwen-7b", card="4090", host_gib=64, accumulated=16, frozen=14),
    "70b-half": dict(shape="70b", card="H100", vram_gib=79.2, host_gib=512, accumulated=32, frozen=40),
    "70b-half-24gb": dict(shape="70b", card="H100", host_gib=512, accumulated=32, frozen=40),
}


def write_model(name, depth, folder):
    from transformers import AutoConfig

    kind, sizes, more = SHAPES[RUNS[name].get("shape", name)]
    config = AutoConfig.for_model(kind, **dict(zip(SIZES, sizes, strict=True)), **more, tie_word_embeddings=False)
    config.num_hidden_layers = depth or config.num_hidden_layers
    hollow.write_model(config, folder)


def offload_with_accelerate(model):
    """Leave the frozen matrices of the layers on the host, with accelerate's hooks to copy each when it is needed.

    It is spared the disk: the hollow card takes them for pageable memory, however small the host is.
    """
    import accelerate

    for layer in model.base_model.model.model.layers:
        for module in layer.modules():
            if any(weight.ndim > 1 and not weight.requires_grad for weight in module.parameters(recurse=False)):
                own = {name: unwritten(weight) for name, weight in module.named_parameters(recurse=False)}
                module.__dict__["_parameters"].update(own)
                hook = accelerate.hooks.AlignDevicesHook(0, offload=True, weights_map=own)
                accelerate.hooks.add_hook_to_module(module, hook)
                module._apply = lambda *_, module=module: module  # or Trainer would move what is on the meta device


def unwritten(weight):
    """A weight of this shape whose pages are never touched, since converting a real one would fill this machine."""
    import mmap

    data = torch.frombuffer(mmap.mmap(-1, weight.nbytes), dtype=weight.dtype).view(weight.shape)
    return torch.nn.Parameter(data, requires_grad=False)


def train(name, depth, steps, streams):
    """Return the figures of the steps after the first, and the planner's for that run."""
    run = RUNS[name]
    state, host = hollow.install(run["card"], run.get("vram_gib", GPU_GIB[run["card"]]), run["host_gib"])
    frozen, targets = run.get("frozen", 0), run.get("targets")
    import peft
    import transformers

    import hf_freeze

    marks = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.on_step_end()

        def on_step_end(self, *_, **__):
            torch.cuda.synchronize()
            marks.append((time.monotonic(), state.kernel_seconds, state.own_seconds, time.process_time()))

    # accelerate copies every weight for each micro-batch, so one of them shows its speed.
    accumulated = run["accumulated"] if streams else 1
    with tempfile.TemporaryDirectory() as folder:
        write_model(name, depth, folder)
        with hf_freeze.lazy_weights():
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
        if targets:
            model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules=targets, task_type="CAUSAL_LM"))
        if not streams:
            offload_with_accelerate(model)
        settings = dict(per_device_train_batch_size=1, gradient_accumulation_steps=accumulated, bf16=True)
        settings["max_grad_norm"] = 1e-7  # the hollow gradients are zero, and are to be clipped all the same
        arguments = transformers.TrainingArguments(
            f"{folder}/out", max_steps=steps, activation_checkpointing=True, save_strategy="no", **settings
        )
        # The other kind of checkpoint stops in mid-module, before accelerate's hook has taken the experts off the card.
        arguments.activation_checkpointing_kwargs = {"use_reentrant": not streams}
        rows = [{"input_ids": row, "labels": row} for row in torch.randint(3, 500, (steps * accumulated, SEQ_LEN))]
        callbacks = [hf_freeze.FreezeTopN(frozen, stream_weights=True)] * streams
        transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[*callbacks, Clock()]).train()

        first, *later = ([end - start for start, end in zip(*pair, strict=True)] for pair in pairwise(marks))
        seconds, busy, own, processor = map(statistics.mean, zip(*later, strict=True))
        result = dict(speed=accumulated * SEQ_LEN / seconds, busy=busy / seconds, first=first[0] / seconds)
        result |= dict(
            gib=state.peak / 2**30,
            pinned=host.peak_pinned / 2**30,
            races=state.races,
            own=own / processor,
            host=processor / seconds,
        )
        if streams:
            machine = dict(host_memory=host.total, gpus=1)  # and the card that it finds
            adapter = dict(lora_rank=RANK, lora_targets=targets) if targets else {}
            settings |= dict(n=frozen, gradient_checkpointing=True)
            plan = hf_freeze.plan_memory(folder, seq_len=SEQ_LEN, stream_weights=True, **machine, **adapter, **settings)
            result |= dict(planned_speed=plan.tokens_per_second, planned_gib=plan.peak_tensor_bytes / 2**30)
    return result


def in_a_process(**job):
    done = subprocess.run([sys.executable, __file__, "--job", json.dumps(job)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{job} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--depth", type=int, help="cut the models short")
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        return print("\n" + json.dumps(train(**options.job)))
    print("| Model | Tokens a second | Planned | accelerate | GiB of tensors | Planned | Card busy | First step |")
    print("|---" * 8 + "|")
    for name in options.only:
        ours = in_a_process(name=name, depth=options.depth, steps=options.steps, streams=True)
        theirs = "-"  # its hooks do not train what they offload
        if "targets" in RUNS[name]:
            theirs = f"{in_a_process(name=name, depth=options.depth, steps=2, streams=False)['speed']:,.0f}"
        print(
            f"| {name} | {ours['speed']:,.0f} | {ours['planned_speed']:,.0f} | {theirs} | "
            f"{ours['gib']:.1f} | {ours['planned_gib']:.1f} | {ours['busy']:.0%} | {ours['first']:.1f} steps |",
            f"{ours['pinned']:.0f} GiB pinned; {ours['races']} races;",
            f"the host is busy for {ours['host']:.0%}, {ours['own']:.0%} of it playing the card",
            flush=True,
        )
    return None


if __name__ == "__main__":
    main()
