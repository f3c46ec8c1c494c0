"""Doing what a run's warning or error says makes it go away."""

import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, get_cosine_schedule_with_warmup

from helpers import tiny
from helpers.alarms import codes_in, told
from hf_freeze import FreezeTopN, freeze

# Each of these gives the arguments of a run with a fault. With `fix`, it is the same run after the printed advice.


def half_weights(fix):
    if fix == "trainable_dtype":
        return dict(subject=tiny.model().half(), options=dict(trainable_dtype="float32"), fp16=True)
    return dict(subject=tiny.model() if fix else tiny.model().half(), bf16=bool(fix), optim="adamw_torch")


def bf16_weights(fix):
    return dict(subject=tiny.model().bfloat16(), n=0, options=dict(rounding=fix), learning_rate=1e-5)


def own_schedule(steps):
    subject = tiny.model()
    optimizer = torch.optim.AdamW(subject.parameters(), lr=1e-2)
    return dict(subject=subject, optimizers=(optimizer, get_cosine_schedule_with_warmup(optimizer, 0, steps)))


def schedule_of_another_length(fix):
    return dict(**own_schedule(12 if fix else 100), max_steps=12)


def flat_schedule(fix):
    return dict(lr_scheduler_type="cosine" if fix else "constant")


def all_layers_frozen(fix):
    return dict(n={None: 4, "-4": -4, "1.0": 1.0}[fix])


def frozen_before(fix):
    subject = tiny.model()
    freeze(subject, 3)
    return dict(subject=subject.requires_grad_(True) if fix else subject)


def adapters_frozen_before(fix):
    subject = tiny.with_lora(tiny.model())
    freeze(subject, 3)
    if fix:
        subject.set_adapter(subject.active_adapter)
    return dict(subject=subject)


def left_out_of_the_optimizer(fix):
    subject = tiny.model()
    weights = [weight for name, weight in subject.named_parameters() if fix == "Add" or "lm_head" not in name]
    options = dict(also=["lm_head"]) if fix == "also" else {}
    return dict(subject=subject, options=options, optimizers=(torch.optim.AdamW(weights), None))


def thawed_at(event, step, fix):
    thaw = tiny.on(event, lambda model, **_: model.model.layers[0].requires_grad_(True), step)
    return dict(callback=thaw, options=dict(keep=["layers.0"]) if fix else {})


def thawed_at_the_start(fix):
    return thawed_at("step_begin", 0, fix)


def thawed_later(fix):
    return thawed_at("step_end", 1, fix)


def graph_cut(fix):
    subject = tiny.model()
    if not fix:
        subject.model.layers[3].register_forward_pre_hook(lambda _, args: (args[0].detach(), *args[1:]))
    return dict(subject=subject)


def head_that_servers_drop(fix):
    options = {None: dict(untie_head=True), "tied": {}, "keep": dict(keep=["lm_head"])}[fix]
    return dict(subject=tiny.model("gemma2"), options=options)


def with_twin_tokens(is_tied):
    subject = tiny.model(tie_word_embeddings=is_tied)
    rows = subject.lm_head.weight.data
    rows[-2:] = rows[5] + 1e-4
    ids = torch.tensor([7, 8, 5, 9, 2])
    return subject, [{"input_ids": ids, "labels": ids}] * 4


def twins_under_lora(fix):
    subject, data = with_twin_tokens(is_tied=False)
    return dict(subject=tiny.with_lora(subject, modules_to_save=["lm_head"] if fix else None), data=data)


def new_token_under_lora(fix):
    subject = AutoModelForCausalLM.from_pretrained(tiny.saved_model())
    subject.resize_token_embeddings(tiny.VOCAB + 1)
    ids = torch.tensor([tiny.VOCAB, 8, 5, 9, 2])
    data = [{"input_ids": ids, "labels": ids.masked_fill(ids == tiny.VOCAB, -100)}] * 4
    return dict(subject=tiny.with_lora(subject, trainable_token_indices=[tiny.VOCAB] if fix else None), data=data)


# A fault, its code, and a word of the printed fix for each way to follow it.
FAULTS = [
    (half_weights, "fp16-weights", ["--bf16", "trainable_dtype"]),
    (bf16_weights, "bf16-rounding", ["stochastic"]),
    (schedule_of_another_length, "decay-length", ["for 12 training steps"]),
    (flat_schedule, "constant-lr", ["cosine"]),
    (all_layers_frozen, "no-layer-trains", ["-4", "1.0"]),
    (frozen_before, "still-frozen", ["requires_grad_(True)"]),
    (adapters_frozen_before, "still-frozen", ["set_adapter"]),
    (left_out_of_the_optimizer, "not-optimized", ["Add", "also"]),
    (thawed_at_the_start, "frozen-gradient", ["keep"]),
    (thawed_later, "not-optimized", ["keep"]),
    (graph_cut, "no-gradient", ["remove the cut"]),
    (head_that_servers_drop, "head-not-served", ["tied", "keep"]),
    (twins_under_lora, "twin-tokens", ["modules_to_save"]),
    (new_token_under_lora, "new-tokens-frozen", ["trainable_token_indices"]),
]


def told_in_run(subject=None, n=2, options=None, callback=None, optimizers=(None, None), **changes):
    def train():
        callbacks = [FreezeTopN(n, **options or {}), *filter(None, [callback])]
        run = tiny.trainer(subject or tiny.model(), *callbacks, **changes)
        run.optimizer, run.lr_scheduler = optimizers
        run.train()

    return told(train)


@pytest.mark.parametrize(("fault", "code", "fixes"), FAULTS, ids=[case[0].__name__ for case in FAULTS])
def test_the_printed_fix_cures_its_finding(fault, code, fixes):
    texts = told_in_run(**fault(None))
    assert code in codes_in(texts)
    for fix in fixes:
        assert fix in " ".join(texts)
        if fault(fix).get("fp16") and not tiny.GPU:
            continue  # a CPU has no gradient scaler
        assert not told_in_run(**fault(fix))


@pytest.mark.parametrize(
    "fix", [dict(save_total_limit=1), dict(save_only_model=True), dict(options={"slim_checkpoints": True})]
)
def test_each_way_to_save_less_makes_the_checkpoints_fit(fix, monkeypatch):
    settings = dict(n=3, save_strategy="steps", save_steps=1, max_steps=6)
    told_in_run(folder="measure", **settings)
    needed = sum(path.stat().st_size for path in Path("measure").glob("*/*"))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: type("Usage", (), {"free": 0.75 * needed}))
    assert codes_in(told_in_run(folder="full", **settings)) == {"disk-space"}
    assert not told_in_run(**settings, **fix)
