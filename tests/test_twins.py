"""Drawn runs beside a hand-frozen stock Trainer: where the twin finishes, ours does, with the same weights.

`--draws 300` runs more of them.
"""

import random
import re
import shutil

import pytest
import torch
from torch.optim.swa_utils import AveragedModel

from helpers import tiny
from helpers.batches import padding, ragged
from helpers.models import from_bf16, untied
from hf_freeze import FreezeTopN, verify_checkpoint

FEEDERS = {"gpt2": ["wte", "wpe"], "opt": ["embed_tokens", "embed_positions", "project_in"], "mamba": ["embeddings"]}
KINDS = ["llama", "llama", "qwen2", "qwen3", "gemma2", "mixtral", "qwen2_moe", "gpt2", "opt", "mamba"]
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


CALLBACKS = {
    "none": lambda _: [],
    "generation": lambda _: [tiny.on("evaluate", generating)],
    "an early stop": lambda _: [
        tiny.on("step_end", lambda control, **_: setattr(control, "should_training_stop", True), 5)
    ],
    "a swapped average": lambda _: swapped_in_average(),
    "an AveragedModel": averaged_model,
    "a save of its own": lambda _: [
        tiny.on("save", lambda model, args, **_: model.save_pretrained(f"{args.output_dir}/own"))
    ],
}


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
        if chance.random() < 0.3 and self.checkpointing != "off":
            self.options["stream_weights"] = True

    def model(self):
        build = tiny.model if self.loaded_in == "fp32" else from_bf16
        subject = build(self.kind, tie_word_embeddings=self.is_tied, use_cache=False)
        subject = subject.bfloat16() if self.loaded_in == "bf16" else subject
        return tiny.with_lora(subject) if self.lora else subject

    def twin_model(self):
        subject = untied(self.model()) if self.options["untie_head"] else self.model()
        frozen = [index for index in range(4) if index < self.n or (3 - index) % self.options["train_every"]]
        layers = [f"{'h' if self.kind == 'gpt2' else 'layers'}.{index}" for index in frozen]
        tiny.by_hand(subject, *(FEEDERS.get(self.kind, ["embed_tokens"]) + layers if layers else ()))
        for weight in subject.parameters():
            weight.data = (
                weight.data.float() if weight.requires_grad and "trainable_dtype" in self.options else weight.data
            )
        return subject

    def run(self, folder, build, *callbacks, **changes):
        def trainer():
            subject, data = build(), ragged(6) if self.is_padded else tiny.samples(6)
            settings = dict(
                data=data, eval_data=data[:2], collator=padding() if self.is_padded else None, folder=folder
            )
            settings |= dict(save_strategy="steps", eval_strategy="steps", eval_steps=self.settings["save_steps"])
            settings |= dict(max_steps=8, learning_rate=1e-3, load_best_model_at_end=self.best, label_names=["labels"])
            return tiny.trainer(
                subject, *callbacks, *CALLBACKS[self.callbacks](subject), **settings, **self.settings, **changes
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
def test_where_the_twin_finishes_ours_does_with_the_same_weights(seed, capsys):
    draw = Draw(seed)
    print(vars(draw))
    try:
        twin = draw.run("twin", draw.twin_model)
    except Exception as error:
        pytest.skip(f"stock Trainer fails too: {error!r:.200}")
    run = draw.run("out", draw.model, FreezeTopN(draw.n, **draw.options), **tiny.checkpointing(draw.checkpointing))
    assert not re.findall(r".*(?:not-checked|not predicted).*", capsys.readouterr().err)  # a failure of our own
    report = verify_checkpoint("out")
    assert report.verdict == "ok", report.findings
    # On transformers 5, stock Trainer does not load a checkpoint's experts, and we do.
    if not (tiny.V5 and draw.kind in ("mixtral", "qwen2_moe") and (draw.resumes or draw.best) and not draw.lora):
        expected = twin.model.bfloat16() if "trainable_dtype" in draw.options and not draw.lora else twin.model
        tiny.assert_same_weights(run.model.float(), expected.float(), 1e-4 if "cache_dir" in draw.options else 0)
