"""The cache serves only calls that are known to be safe, and says so when it cannot vouch for what it served."""

from functools import partial, wraps
from pathlib import Path

import pytest
import torch
from transformers import DataCollatorWithFlattening, Trainer

from helpers import tiny, users_code
from helpers.batches import padding, ragged
from hf_freeze import FreezeTopN

RUN = dict(max_steps=20, learning_rate=1e-3, data=ragged(), collator=padding(), kv_cache=True)


@pytest.fixture
def compared(capsys):
    """Runs with the cache and without. Gives the warnings, and how many batches skipped the prefix."""

    def run_both(*callbacks, build=tiny.model, same=True, **changes):
        reference = tiny.train(build(), FreezeTopN(2), *callbacks, **{**RUN, **changes})
        with tiny.warned() as warnings:
            run = tiny.train(build(), FreezeTopN(2, cache_dir="cache"), *callbacks, **{**RUN, **changes})
        if same:
            tiny.assert_same_run(run, reference, 1e-5)
        return warnings, int(capsys.readouterr().err.partition("was skipped in ")[2].split()[0])

    return run_both


def no_kv(kind="llama"):
    return tiny.model(kind, use_cache=False)


class ReadsPadding(Trainer):
    def compute_loss(self, model, inputs, **_):
        output = model(**inputs)
        return output.loss + output.logits.square().mean()


class GivenAFunction(Trainer):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, compute_loss_func=lambda output, *_, **__: output.logits.square().mean(), **kwargs)


def with_own_loss_function():
    subject = no_kv()
    subject.loss_function = lambda logits, **_: logits.square().mean()
    return subject


@pytest.mark.parametrize("way", [{"kind": ReadsPadding}, {"kind": GivenAFunction}, {"build": with_own_loss_function}])
def test_a_loss_of_ones_own_gets_real_values_at_the_padding(compared, way):
    warnings, skipped = compared(**{"build": no_kv, **way}, max_steps=32)
    assert skipped and not warnings


def test_a_tensor_that_a_loss_sets_on_the_layers_is_part_of_the_key(compared):
    kind = users_code.trainer_with(users_code.LOSSES["sets a tensor on the layers"])
    warnings, skipped = compared(build=no_kv, kind=kind, max_steps=32)
    assert skipped and not warnings


def test_metrics_get_real_logits_at_the_padding(compared):
    sums = []

    class Measuring(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, compute_metrics=lambda p: sums.append(p.predictions.sum()) or {}, **kwargs)

    assert compared(kind=Measuring, eval_data=ragged(4, seed=1), eval_strategy="epoch")[1] > 13
    assert sums[5:] == pytest.approx(sums[:5], abs=1e-2)


def test_a_loss_that_reuses_keys_and_values_runs_the_layers(compared):
    class TwoPasses(Trainer):
        def compute_loss(self, model, inputs, **_):
            head, tail = inputs["input_ids"][:, :3], inputs["input_ids"][:, 3:]
            return model(tail, labels=tail, past_key_values=model(head, use_cache=True).past_key_values).loss

    warnings, skipped = compared(kind=TwoPasses)
    assert not skipped and "past_key_values" in warnings[0]


@pytest.mark.parametrize("extra", [object(), [1, 2], {"a": "b"}, torch.ones(1)])
def test_an_input_of_unknown_type_is_passed_through(compared, extra):
    warnings, skipped = compared(collator=lambda batch: {**padding()(batch), "extra": extra}, max_steps=8)
    assert not skipped and "also takes extra" in warnings[0]


def first(model):
    return model.model.layers[0]


CHANGES = {
    "dropout": lambda model: setattr(first(model).self_attn, "attention_dropout", 0.3),
    "setting": lambda model: setattr(first(model).input_layernorm, "variance_epsilon", 0.1),
    "one element": lambda model: first(model).mlp.up_proj.weight[3, 5].add_(1),
    "through data": lambda model: first(model).mlp.up_proj.weight.data.mul_(2),
    "new weight": lambda model: setattr(
        first(model).mlp.up_proj, "weight", torch.nn.Parameter(first(model).mlp.up_proj.weight * 2, False)
    ),
    "new module": lambda model: setattr(first(model).mlp, "act_fn", torch.nn.Tanh()),
    "hook": lambda model: first(model).mlp.register_forward_hook(lambda _m, _i, output: output * 9),
    "buffer": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
    "embedding": lambda model: model.model.embed_tokens.weight[5].mul_(2),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_in_mid_run_is_noticed_by_the_next_batch(compared, change):
    warnings, skipped = compared(tiny.on("step_end", lambda model, **_: change(model), 12))
    assert skipped >= 5 and not any("stale" in text for text in warnings)


def test_weights_that_are_only_loaded_again_keep_the_cache_on(compared):
    reload = tiny.on("step_end", lambda model, **_: model.load_state_dict(model.state_dict()), 12)
    assert compared(reload) == ([], 13)


def test_a_change_that_slipped_past_is_owned_up_to_and_leaves_no_entry(compared):
    hidden = tiny.on("step_end", lambda model, **_: first(model).mlp.up_proj.weight.data[0, 0].add_(1e-3), 2)
    warnings, skipped = compared(hidden, same=False)
    assert f"Up to {skipped} batches may have had stale values" in warnings[0] and "not affected" not in warnings[0]
    assert not any(path.is_file() for path in Path("cache").rglob("*"))


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gemma2"])
@pytest.mark.parametrize("extras", [{}, {"return_flash_attn_kwargs": True, "return_seq_idx": True}])
def test_padding_free_batches_hit_whatever_their_neighbours(compared, kind, extras):
    data = [{"input_ids": sample["input_ids"].tolist()} for sample in ragged()]
    assert compared(build=lambda: no_kv(kind), data=data, collator=DataCollatorWithFlattening(**extras)) == ([], 13)


def test_packed_samples_that_affect_each_other_are_keyed_as_whole_rows(compared):
    data = [{"input_ids": sample["input_ids"].tolist()} for sample in ragged()]
    warnings, _ = compared(build=lambda: no_kv("jamba"), data=data, collator=DataCollatorWithFlattening())
    assert len(warnings) == 2 and "affect each other" in warnings[0] and "packing-leak" in warnings[1]


def halved(forward, hidden, *args, **kwargs):
    return forward(hidden * 0.5, *args, **kwargs)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner: partial(halved, inner),
        lambda inner: wraps(inner)(lambda *args, **named: halved(inner, *args, **named)),
    ],
    ids=["partial", "wraps"],
)
def test_each_wrapper_that_is_put_on_a_frozen_layer_takes_effect_at_once(wrap):
    def wrap_again(model, state, **_):
        if state.global_step in (8, 16):
            model.model.layers[0].forward = wrap(model.model.layers[0].forward)

    settings = dict(data=tiny.samples(4), max_steps=24, learning_rate=1e-3)
    cached, plain = (
        tiny.train(tiny.model(), FreezeTopN(2, cache_dir=folder), tiny.on("step_end", wrap_again), **settings)
        for folder in ("cache", None)
    )
    tiny.assert_same_run(cached, plain, 1e-5)
