"""The prefix is computed once for each sample, with no change in the result."""

import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from helpers import lookalikes, tiny
from helpers.batches import padding, ragged
from helpers.models import from_bf16, llava, with_images
from hf_freeze import FreezeTopN

EPOCHS = dict(max_steps=12, learning_rate=1e-3, data=ragged(), collator=padding(), kv_cache=True)


def counted(subject, *callbacks, **changes):
    """The run, and how many batches really went through the first layer."""
    calls = []
    first = next(
        module
        for name, module in subject.named_modules()
        if name.endswith(("layers.0", "h.0")) and "vision" not in name
    )
    first.register_forward_hook(lambda *_: calls.append(1))
    return tiny.train(subject, *callbacks, **{**EPOCHS, **changes}), len(calls)


def cached(n=2, **options):
    return FreezeTopN(n, cache_dir="cache", **options)


@pytest.mark.parametrize("kind", ["qwen2", "mixtral", "gemma2"])
@pytest.mark.parametrize("mode", ["off", "default"])
@pytest.mark.smoke
def test_later_epochs_and_evaluations_skip_the_prefix(kind, mode):
    settings = dict(eval_data=ragged(4, seed=1), eval_strategy="epoch", **tiny.checkpointing(mode))
    reference, all_batches = counted(tiny.model(kind), FreezeTopN(2), **settings)
    run, batches = counted(tiny.model(kind), cached(), **settings)
    # One epoch and one evaluation fill the cache, and the first three hits are checked.
    assert (all_batches, batches) == (15, 8)
    tiny.assert_same_run(run, reference, 1e-5)
    assert tiny.losses(run, "eval_loss") == pytest.approx(tiny.losses(reference, "eval_loss"), abs=1e-5)


@pytest.mark.parametrize("collator", [padding("left"), padding(score_padding=True)])
def test_padding_that_the_loss_reads_is_part_of_the_key(collator):
    reference, _ = counted(tiny.model(), FreezeTopN(2), collator=collator, max_steps=32)
    run, batches = counted(tiny.model(), cached(), collator=collator, max_steps=32)
    tiny.assert_same_run(run, reference, 1e-5)
    assert batches < 32


@pytest.mark.parametrize(
    ("head", "targets"),
    [("QuestionAnswering", dict(start_positions=1, end_positions=2)), ("SequenceClassification", dict(labels=1))],
)
def test_a_head_that_reads_padding_gets_the_real_values(head, targets):
    def build():
        torch.manual_seed(0)
        return getattr(transformers, f"AutoModelFor{head}").from_config(tiny.config(pad_token_id=2))

    masks = [(torch.arange(10) < 4 + index % 3).long() for index in range(8)]
    data = [
        dict(input_ids=s["input_ids"] * m, attention_mask=m, **targets)
        for s, m in zip(tiny.samples(8), masks, strict=True)
    ]
    reference, _ = counted(build(), FreezeTopN(2), data=data, collator=None)
    run, batches = counted(build(), cached(), data=data, collator=None)
    tiny.assert_same_run(run, reference, 1e-5)
    assert batches == 7


def test_a_layer_that_is_thawed_in_mid_run_learns_in_fp32_and_uncached():
    def thaw(model, optimizer, **_):
        optimizer.param_groups[0]["params"] += model.model.layers[1].requires_grad_(True).parameters()

    plain = tiny.by_hand(from_bf16(), *tiny.llama_prefix())
    settings = dict(bf16=True, **PLAIN)
    reference, _ = counted(plain, tiny.on("step_end", thaw, 9), **settings)
    with tiny.warned() as warnings:
        run, _ = counted(from_bf16(), cached(), tiny.on("step_end", thaw, 9), **settings)
    tiny.assert_same_run(run, reference, 1e-5)
    assert len(warnings) == 1 and "has been thawed" in warnings[0]


def test_a_later_run_hits_and_a_changed_model_or_sample_misses():
    counted(tiny.model(), cached())
    assert counted(tiny.model(), cached(), learning_rate=5e-3, seed=7, per_device_train_batch_size=4)[1] == 4
    changed = tiny.model()
    changed.model.layers[1].mlp.up_proj.weight.data[0, 0] += 1e-3
    for subject, options, changes in [
        (changed, {}, {}),
        (tiny.model(rms_norm_eps=1e-3), {}, {}),
        (tiny.model(), {"n": 3}, {}),
        (tiny.model(), {}, {"bf16": True}),
        (tiny.model(), {}, {"data": ragged(seed=3)}),
    ]:
        assert counted(subject, cached(**options), **changes)[1] == 7


def with_context_mixed_in():
    subject = tiny.model()
    forward = subject.model.layers[0].mlp.forward
    subject.model.layers[0].mlp.forward = lambda hidden: forward(hidden) + 50 * forward(hidden).mean(0)
    return subject


def with_a_hook():
    subject = tiny.model()
    subject.model.layers[1].mlp.register_forward_hook(lambda _m, _i, output: output * 2)
    return subject


PLAIN = dict(data=tiny.samples(8), collator=None)


@pytest.mark.parametrize(
    ("build", "options", "changes", "reason"),
    [
        (lambda: tiny.model(attention_dropout=0.1), {}, {}, "is random"),
        (lambda: tiny.model("gpt2", embd_pdrop=0.1), {}, {}, "is random"),
        (tiny.model, {}, {"neftune_noise_alpha": 5}, "is random"),
        (lambda: tiny.model("mixtral", router_jitter_noise=0.1), {}, {}, "is random"),
        (lambda: tiny.model("mixtral", output_router_logits=True), {}, {}, "output_router_logits"),
        (lambda: tiny.model(num_kv_shared_layers=1, use_cache=False), {}, {}, "reuse the keys"),
        (tiny.model, {"keep": "embed_tokens"}, {}, "trains upstream"),
        (llava, {}, {**PLAIN, "data": with_images()}, "given embeddings"),
        (lookalikes.chatglm, {}, PLAIN, "not laid out"),
        (with_a_hook, {}, {}, "a hook of your own"),
        (with_context_mixed_in, {}, PLAIN, "differed from a fresh one"),
    ],
)
def test_an_impure_prefix_switches_the_cache_off_with_the_reason(build, options, changes, reason):
    reference, _ = counted(build(), FreezeTopN(2, **options), **changes)
    with tiny.warned() as warnings:
        run = tiny.train(build(), cached(**options), **{**EPOCHS, **changes})
    assert len(warnings) == 1 and reason in warnings[0]
    tiny.assert_same_run(run, reference)


def test_damage_a_cap_and_a_failing_disk_mean_recomputing():
    reference, _ = counted(tiny.model(), FreezeTopN(2))
    counted(tiny.model(), cached())
    entries = sorted(path for path in Path("cache").rglob("*") if path.is_file())
    os.truncate(entries[0], 7)
    entries[1].write_bytes(entries[1].read_bytes()[:-1] + b"\x7f")
    entries[2].write_bytes(entries[3].read_bytes())
    tiny.assert_same_run(counted(tiny.model(), cached())[0], reference, 1e-5)

    shutil.rmtree("cache")
    with tiny.warned() as warnings:
        tiny.assert_same_run(counted(tiny.model(), cached(cache_size=3000))[0], reference, 1e-5)
    assert "reached its cap" in warnings[0]
    assert 0 < sum(path.stat().st_size for path in Path("cache").rglob("*") if path.is_file()) <= 3000

    shutil.rmtree("cache")
    take_away = tiny.on("step_end", lambda **_: os.rename("cache", "gone"), step=1)
    with tiny.warned() as warnings:
        tiny.assert_same_run(counted(tiny.model(), cached(), take_away)[0], reference, 1e-5)
    assert "a write failed" in warnings[0]


def test_generation_during_training_is_unaffected():
    def generations(callback):
        made = []
        prompt = ragged()[0]["input_ids"][None].to(tiny.DEVICE)
        counted(
            tiny.model(),
            callback,
            tiny.on("epoch_end", lambda model, **_: made.append(model.generate(prompt, max_new_tokens=4).tolist())),
        )
        return made

    assert generations(cached()) == generations(FreezeTopN(2))
