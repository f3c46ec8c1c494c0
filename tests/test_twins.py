"""Drawn runs beside a hand-frozen stock Trainer: where the twin finishes, ours does, with the same weights.

`--draws 300` runs more of them.
"""

import os
import random
import re
import shutil
from functools import partial

import pytest
import torch
from torch.optim.swa_utils import AveragedModel
from transformers import AutoModelForCausalLM, TrainerCallback

from helpers import tiny, users_code
from helpers.alarms import codes_in
from helpers.batches import padding, ragged
from helpers.data_sources import AugmentedDataset, AugmentedStream, as_table, augmented_table
from helpers.models import from_bf16, untied, widened
from helpers.streaming import KEEPING_NO_LAYER, KEEPING_NOTHING
from hf_freeze import FreezeTopN, verify_checkpoint
from hf_freeze.config.options import LINT_CODES
from hf_freeze.updates.stepping_in_parts import SteppingInParts

# The linter's warnings that some draws bring on themselves.
DESERVED = {"constant-lr", "single-process", "does-not-fit", "narrow-fit", "resume-finished"}
FEEDERS = {"gpt2": ["wte", "wpe"], "opt": ["embed_tokens", "embed_positions", "project_in"], "mamba": ["embeddings"]}
KINDS = ["llama", "llama", "qwen2", "qwen3", "gemma2", "mixtral", "qwen2_moe", "gpt2", "opt", "mamba"]
MIXTURES = ("mixtral", "qwen2_moe")
# Under those, stock Trainer refuses these losses too, or differs from its own run without checkpoints.
NOT_UNDER_REENTRANT_CHECKPOINTS = ("takes gradients after a warm-up", "reads hidden states", "calls twice")
SETTINGS = dict(
    gradient_accumulation_steps=[1, 1, 3],
    per_device_train_batch_size=[1, 2, 3],
    optim=["adamw_torch", "adamw_torch_fused", "adafactor", "sgd"],
    lr_scheduler_type=["linear", "cosine", "constant"],
    warmup_steps=[0, 2],
    weight_decay=[0.0, 0.1],
    max_grad_norm=[0.0, 1.0],
    label_smoothing_factor=[0.0, 0.0, 0.1],
    neftune_noise_alpha=[None, None, None, 5],
    save_steps=[2, 3],
    save_total_limit=[None, 1, 2],
    save_only_model=[False, False, True],
    eval_on_start=[False, True],
    auto_find_batch_size=[False, False, True],
    bf16=[False, True],
)
OPTIONS = dict(slim_checkpoints=[False, True], store_16bit=[True, True, False], gpu_memory=["80GB"] * 9 + ["300KB"])


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("draws")))


def swapped_in_average():
    """Every weight is averaged, and the averages are what a checkpoint holds."""
    averages = []

    def swap(model, **_):
        for average, weight in zip(averages, model.parameters(), strict=True):
            average.data, weight.data = weight.data, average.data

    def update(model, control, **_):
        averages.extend(() if averages else (weight.detach().clone() for weight in model.parameters()))
        for average, weight in zip(averages, model.parameters(), strict=True):
            if weight.requires_grad:
                average.lerp_(weight.data, 0.3)
        if control.should_save:
            swap(model)

    return [tiny.on("step_end", update), tiny.on("save", swap)]


def averaged_model(subject):
    average = AveragedModel(subject).to(tiny.DEVICE)
    return [tiny.on("step_end", lambda model, **_: average.update_parameters(model))]


def generating(model, **_):
    model.generate(input_ids=torch.tensor([[5, 6]], device=tiny.DEVICE), max_new_tokens=2, do_sample=False)


def wrapping_each_layer(model, **_):
    for layer in model.modules():
        if isinstance(layer, tiny.transformers.GradientCheckpointingLayer):
            layer.forward = partial(scaled, layer.forward)


def scaled(forward, hidden, *args, **kwargs):
    return forward(hidden * 0.5, *args, **kwargs)


def swapping_each_forward(model, **_):
    """As the kernels library does."""
    for layer in model.modules():
        if isinstance(layer, tiny.transformers.GradientCheckpointingLayer):
            layer.forward = type(layer).forward.__get__(layer)


def hooking_each_layer(model, **_):
    for layer in model.modules():
        if isinstance(layer, tiny.transformers.GradientCheckpointingLayer):
            layer.register_forward_pre_hook(lambda _, args: (args[0] * 0.5, *args[1:]))


def halving_the_gradients(model, **_):
    for weight in model.parameters():
        if weight.grad is not None:
            weight.grad /= 2


def touching_the_source(**_):
    if os.path.exists("base/model.safetensors"):
        os.utime("base/model.safetensors")


def stopping(control, **_):
    control.should_training_stop = True


def annealing(model, state, **_):
    model.config.annealed = 1 / state.global_step


def saving(model, args, **_):
    model.save_pretrained(f"{args.output_dir}/own")


# Each makes its callbacks from the model and the list of rows.
CALLBACKS = {
    "none": lambda *_: [],
    "generation": lambda *_: [tiny.on("evaluate", generating)],
    "an early stop": lambda *_: [tiny.on("step_end", stopping, 5)],
    "a swapped average": lambda *_: swapped_in_average(),
    "an AveragedModel": lambda subject, _: averaged_model(subject),
    "a save of its own": lambda *_: [tiny.on("save", saving)],
    "a reader of the loader": lambda *_: [tiny.on("evaluate", lambda eval_dataloader, **_: list(eval_dataloader))],
    "rows that change": lambda _, rows: [tiny.on("step_end", lambda **_: rows.reverse(), 1)],
    "a wrapper": lambda *_: [tiny.on("step_end", wrapping_each_layer, 2)],
    "swapped kernels": lambda *_: [tiny.on("evaluate", swapping_each_forward)],
    "an annealed setting": lambda *_: [tiny.on("step_end", annealing)],
    "a hook": lambda *_: [tiny.on("step_end", hooking_each_layer, 2)],
    "a look at each micro-batch": lambda *_: [tiny.on("substep_end", halving_the_gradients)],
    "a touch": lambda *_: [tiny.on("step_end", touching_the_source, 2)],
}


SOURCES = {
    "list": lambda rows: rows,
    "table": as_table,
    "transformed table": augmented_table,
    "data set": AugmentedDataset,
    "stream": AugmentedStream,
}


def randomly_cut(rows):
    return padding()([{"input_ids": row["input_ids"][: random.randint(3, 9)]} for row in rows])


class RoundingStochastically(TrainerCallback):
    """Gives a stock Trainer's optimizer our rounding, and nothing else of ours."""

    def on_train_begin(self, args, state, control, optimizer, **_):
        self.stepping = SteppingInParts(optimizer.optimizer, lambda: f"{args.seed} {state.global_step}")
        self.stepping.__enter__()

    def on_train_end(self, *_, **__):
        self.stepping.__exit__()


class Draw:
    def __init__(self, seed):
        chance = random.Random(seed)
        self.kind, self.n, self.callbacks = chance.choice(KINDS), chance.randint(0, 3), chance.choice(list(CALLBACKS))
        self.is_tied, self.is_padded, self.best, self.resumes, self.twice = (
            chance.random() < p for p in (0.4, 0.5, 0.3, 0.3, 0.15)
        )
        self.lora = chance.random() < 0.3 and self.kind not in FEEDERS
        self.loaded_in = chance.choice(["fp32", "fp32 from bf16", "bf16"])
        self.checkpointing = chance.choice(["off", "default", "reentrant", "non-reentrant"])
        self.settings = {name: chance.choice(values) for name, values in SETTINGS.items()}
        self.options = {name: chance.choice(values) for name, values in OPTIONS.items()}
        self.options["untie_head"] = self.is_tied and not self.lora and chance.random() < 0.5
        if (
            self.loaded_in == "bf16"
            and self.settings["bf16"]
            and self.callbacks != "an AveragedModel"
            and chance.random() < 0.5
        ):
            self.options["trainable_dtype"], self.twice = "float32", False
        if self.loaded_in != "bf16" and not self.settings["bf16"] and chance.random() < 0.5:
            self.options["cache_dir"] = "cache"
        if self.callbacks == "an AveragedModel":
            self.options["untie_head"] = False  # a copy made beforehand would lack the head
        self.options["train_every"] = chance.choice([1, 1, 2, 3])
        if chance.random() < 0.6 and self.checkpointing != "off":
            self.options["stream_weights"] = True
            self.options["gpu_memory"] = chance.choice([self.options["gpu_memory"], *[KEEPING_NO_LAYER] * 3])
            if self.settings["gradient_accumulation_steps"] > 1:
                self.settings["neftune_noise_alpha"] = None  # a sweep draws its noise in another order
        self.source = chance.choice(["list", "list", *SOURCES])
        self.collator = chance.choice([padding(), padding("left"), randomly_cut]) if self.is_padded else None
        self.is_from_files, self.wishes_for_fsdp = chance.random() < 0.5, chance.random() < 0.1
        self.adapts_experts = self.lora and tiny.V5 and self.kind in MIXTURES and chance.random() < 0.5
        self.options.setdefault("cache_dir", chance.choice([None, "false"]))
        self.loss = chance.choice([None] * 7 + ["sees only logits"] * 2 + list(users_code.LOSSES))
        if self.loss in NOT_UNDER_REENTRANT_CHECKPOINTS and self.checkpointing != "off":
            self.checkpointing = "non-reentrant"
        if "stream_weights" in self.options and chance.random() < 0.5:
            self.settings |= dict(gradient_accumulation_steps=chance.choice([2, 3]), neftune_noise_alpha=None)
        if "stream_weights" in self.options and (chance.random() < 0.5 or self.options["gpu_memory"] == "300KB"):
            self.options["gpu_memory"], self.settings["neftune_noise_alpha"] = KEEPING_NOTHING, None
            if self.is_tied and not (self.n or self.lora or self.options["untie_head"]):
                self.settings["gradient_accumulation_steps"] = 1  # a sweep sums the head's gradients first
        # What keeps small updates is the one thing that a stock Trainer lacks, so the twin is given it, or ours not.
        self.is_rounded = self.loaded_in == "bf16" and "trainable_dtype" not in self.options
        if self.is_rounded and chance.random() < 0.3:
            self.options["rounding"], self.is_rounded = "nearest", False
        self.is_rounded &= self.n > 0 or self.options["train_every"] > 1 or "stream_weights" in self.options

    def model(self):
        build = tiny.model if self.loaded_in == "fp32" else from_bf16
        subject = build(self.kind, tie_word_embeddings=self.is_tied, use_cache=False)
        subject = subject.bfloat16() if self.loaded_in == "bf16" else subject
        if self.is_from_files:
            if not os.path.exists("base"):
                subject.save_pretrained("base")
            subject = tiny.with_one_kernel(AutoModelForCausalLM.from_pretrained("base", dtype="auto"))
        on_experts = {"target_parameters": ["experts.gate_up_proj"]} if self.adapts_experts else {}
        return tiny.with_lora(subject, **on_experts) if self.lora else subject

    def twin_model(self):
        subject = untied(self.model()) if self.options["untie_head"] else self.model()
        frozen = [index for index in range(4) if index < self.n or (3 - index) % self.options["train_every"]]
        layers = [f"{'h' if self.kind == 'gpt2' else 'layers'}.{index}" for index in frozen]
        tiny.by_hand(subject, *(FEEDERS.get(self.kind, ["embed_tokens"]) + layers if layers else ()))
        return widened(subject) if "trainable_dtype" in self.options else subject

    def run(self, folder, build, *callbacks, **changes):
        def trainer():
            subject, rows = build(), ragged(6) if self.is_padded else tiny.samples(6)
            settings = dict(data=SOURCES[self.source](rows), eval_data=rows[:2], collator=self.collator, folder=folder)
            settings |= dict(save_strategy="steps", eval_strategy="steps", eval_steps=self.settings["save_steps"])
            settings |= dict(max_steps=8, learning_rate=1e-3, load_best_model_at_end=self.best, label_names=["labels"])
            if self.loss:
                own = users_code.LOSSES.get(self.loss)
                settings["kind"] = users_code.trainer_with(own) if own else users_code.WithLossFunction
            return tiny.trainer(
                subject, *callbacks, *CALLBACKS[self.callbacks](subject, rows), **settings, **self.settings, **changes
            )

        run = trainer()
        run.train()
        if self.resumes:
            for late in ("checkpoint-8", "checkpoint-6") if self.settings["save_total_limit"] is None else ():
                shutil.rmtree(f"{folder}/{late}", ignore_errors=True)
            run = trainer()
            run.train(resume_from_checkpoint=True)
        if self.twice:
            run.train()
        run.save_model()
        return run


@pytest.mark.smoke
def test_where_the_twin_finishes_ours_does_with_the_same_weights(seed, capsys, monkeypatch, record_property):
    draw = Draw(seed)
    print(vars(draw))
    if draw.wishes_for_fsdp:
        monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    try:
        twin = draw.run("twin", draw.twin_model, *[RoundingStochastically()] * draw.is_rounded)
    except Exception as error:
        pytest.skip(f"stock Trainer fails too: {error!r:.200}")
    with tiny.warned() as warnings:
        run = draw.run("out", draw.model, FreezeTopN(draw.n, **draw.options), **tiny.checkpointing(draw.checkpointing))
    assert codes_in(warnings) & set(LINT_CODES) <= DESERVED | ({"loss-scale"} if draw.loss else set()), warnings
    said = capsys.readouterr().err
    assert not re.findall(r".*(?:not-checked|not predicted).*", said)  # a failure of our own
    record_property("trains_on_host", "for lack of room on the GPU: trainable layers" in said)
    report = verify_checkpoint("out")
    assert report.verdict == "ok", report.findings
    # On transformers 5, stock Trainer does not load a checkpoint's experts, and we do.
    if not (tiny.V5 and draw.kind in MIXTURES and (draw.resumes or draw.best) and not draw.lora):
        expected = twin.model.bfloat16() if "trainable_dtype" in draw.options and not draw.lora else twin.model
        tiny.assert_same_weights(run.model.float(), expected.float(), 1e-4 if os.path.exists("cache") else 0)
    assert not os.path.exists("false")
