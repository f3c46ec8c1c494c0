"""A streamed run is the resident run, bit for bit, and moves each layer once a window."""

import math
import threading

import pytest
import torch

from helpers import lookalikes, tiny
from helpers.batches import padding, ragged
from helpers.models import llava, with_images
from helpers.streaming import (
    assert_identical,
    loader,
    our_threads,
    passes,
    slow_link,
    streamed,
    streamer_of,
    train,
    trust,
)
from hf_freeze import FreezeError, FreezeTopN
from hf_freeze.schedule import sweep_sizes
from hf_freeze.schedule.sweep import Sweep
from hf_freeze.storage import host_memory, layer_copy
from hf_freeze.storage.copy_cost import CopyCost

EVALUATING = dict(eval_data=ragged(10, seed=1), eval_strategy="epoch", per_device_eval_batch_size=2)
REAL_WINDOW_TOKENS = sweep_sizes.window_tokens


@pytest.fixture(autouse=True)
def whole_epochs(monkeypatch):
    """So that counts do not depend on the clock."""
    monkeypatch.setattr(sweep_sizes, "window_tokens", lambda _: 10**6)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("mixtral", {}),
        ("gemma2", {"sliding_window": 3, "tie_word_embeddings": False}),
        ("jamba", {}),
        ("mamba", {}),
        ("gpt2", {}),
    ],
)
@pytest.mark.parametrize("mode", ["off", "default"])
@pytest.mark.smoke
def test_gradients_and_weights_are_those_of_a_resident_run(kind, changes, mode):
    load, settings = loader(kind, **changes), {**EVALUATING, **tiny.checkpointing(mode)}
    run = train(load(), streamed(), **settings)
    # Out of their file, as on any device: a CPU's product with one token depends on the weight's alignment.
    resident = load()
    for weight in resident.base_model.get_submodule("h" if kind == "gpt2" else "layers")[:4].parameters():
        weight.data = weight.data.clone()
    assert_identical(run, train(resident, FreezeTopN(4), **settings))
    # Of 20 batches: a control pass in training and in evaluation, and then a visit for each epoch of each.
    assert passes(run.model) == 6


@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant"])
@pytest.mark.parametrize("n", [0, 3])
@pytest.mark.parametrize("pins", [False, True])
@pytest.mark.smoke
def test_lora_streams_both_ways_over_a_slow_link_with_two_layers_at_most(mode, n, pins, monkeypatch, capsys):
    load, settings = loader(), dict(max_steps=3, **tiny.checkpointing(mode))
    reference = train(tiny.with_lora(load()), FreezeTopN(n), **settings)
    link = slow_link(monkeypatch, pins, delay=0.003)
    monkeypatch.setattr(layer_copy, "STAGING_BYTES", 8192)
    run = train(tiny.with_lora(load()), streamed(n), **settings)
    assert_identical(run, reference)
    assert link.most_alive == 2 * max(layer.n_bytes for layer in streamer_of(run.model).layers.values())
    assert not link.alive and link.threads == (set() if pins else {"hf_freeze-stream"}) and not our_threads()
    report = capsys.readouterr().err
    assert ("pinned" if pins else "read from their files") in report and f"{n}-5 streamed in both directions" in report


@pytest.mark.skipif(not tiny.V5, reason="every_n_layers came with transformers 5")
def test_checkpointing_some_layers_is_not_enough_for_crossed_ones():
    some = dict(activation_checkpointing=True, activation_checkpointing_kwargs={"every_n_layers": 2})
    with pytest.raises(FreezeError, match="every_n_layers"):
        train(tiny.with_lora(loader()()), streamed(3), **some)


def test_crossed_layers_need_checkpointing_unless_they_fit():
    load = loader()
    with pytest.raises(FreezeError, match="layers 3-5.*--gradient_checkpointing"):
        train(tiny.with_lora(load()), streamed(3))
    run = train(tiny.with_lora(load()), streamed(3, gpu_memory="8GB"))
    assert len(streamer_of(run.model).layers) == 3
    assert_identical(run, train(tiny.with_lora(load()), FreezeTopN(3)))


@pytest.mark.parametrize(
    "settings",
    [
        {"per_device_train_batch_size": 1},
        {"gradient_accumulation_steps": 4},
        {"dataloader_num_workers": 1},
        {"collator": padding("left")},
        {"bf16": True},
        {"dataloader_drop_last": True, "per_device_train_batch_size": 5},
    ],
)
def test_windows_span_optimizer_steps(settings):
    load = loader()
    run = train(load(), streamed(), **settings)
    assert_identical(run, train(load(), FreezeTopN(4), **settings))
    assert passes(run.model) == 1 + math.ceil(run.state.epoch)


def test_a_window_is_no_larger_than_memory_allows(monkeypatch):
    load = loader()
    reference = train(load(), FreezeTopN(4))
    monkeypatch.setattr(host_memory, "room", lambda: 20 * 5000)
    run = train(load(), streamed())
    assert_identical(run, reference)
    assert 3 < passes(run.model) < 10


def test_after_a_sweep_that_fails_each_layer_is_loaded_as_it_is_called(monkeypatch, capsys):
    def failing(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    load = loader()
    monkeypatch.setattr(Sweep, "_forward_through", failing)
    assert_identical(train(load(), streamed()), train(load(), FreezeTopN(4)))
    assert capsys.readouterr().err.count("our own code failed") == 1 and not our_threads()


def test_fp32_masters_over_streamed_bf16_weights():
    loader()().bfloat16().save_pretrained("half")

    def load():
        return tiny.AutoModelForCausalLM.from_pretrained("half", dtype="auto")

    run = train(load(), streamed(trainable_dtype="float32"))
    assert_identical(run, train(load(), FreezeTopN(4, trainable_dtype="float32")))
    assert passes(run.model) == 3


class OnTheFly(tiny.Trainer):
    def compute_loss(self, model, inputs, **_):
        ids = inputs["input_ids"].flip(1)
        return model(ids, labels=ids, use_cache=False).loss


PLAIN = dict(data=tiny.samples(12), collator=None)


@pytest.mark.parametrize(
    ("build", "changes", "reason"),
    [
        (lambda: tiny.model(attention_dropout=0.1), {}, "is random"),
        (lambda: tiny.model("mixtral", output_router_logits=True), {}, "output_router_logits"),
        (tiny.model, {"kind": OnTheFly}, "made on the fly"),
        (llava, {**PLAIN, "data": with_images()}, "given embeddings"),
        (lookalikes.chatglm, {**PLAIN, **tiny.checkpointing("default")}, "not laid out"),
    ],
)
def test_where_it_cannot_run_ahead_each_layer_is_loaded_as_called_and_that_is_said_once(
    build, changes, reason, monkeypatch, capsys
):
    trust(monkeypatch, __name__, lookalikes.__name__)
    run = train(build(), streamed(2), **changes)
    assert_identical(run, train(build(), FreezeTopN(2), **changes))
    (note,) = [line for line in capsys.readouterr().err.splitlines() if "loaded as it is called" in line]
    assert reason in note and "Each pass moves" in note and 10 <= passes(run.model) <= 11  # with a control pass


def test_a_cached_epoch_moves_no_weights_and_the_cache_works_on_its_own_thread(monkeypatch):
    from hf_freeze.schedule import cache_store

    moved, threads, digest = [], set(), cache_store._digest
    monkeypatch.setattr(cache_store, "_digest", lambda *a: threads.add(threading.current_thread().name) or digest(*a))
    load, each_epoch = loader(), tiny.on("epoch_end", lambda model, **_: moved.append(passes(model)))
    run = train(load(), streamed(cache_dir="cache"), each_epoch, max_steps=90, learning_rate=1e-4)
    tiny.assert_same_run(run, train(load(), FreezeTopN(4), max_steps=90, learning_rate=1e-4), 1e-5)
    assert moved == [2] * 15 and threads == {"hf_freeze-cache_0"} and not our_threads()


def first(model):
    return model.model.layers[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda model, **_: first(model).mlp.up_proj.weight[3, 5].add_(1),
        lambda model, **_: first(model).mlp.up_proj.weight.data.mul_(2),
        lambda model, **_: first(model).mlp.up_proj.weight.data[3, 5].add_(1),
        lambda model, **_: setattr(first(model).mlp.up_proj.weight, "data", first(model).mlp.up_proj.weight * 2),
        lambda model, **_: setattr(first(model).input_layernorm, "variance_epsilon", 0.1),
        lambda model, **_: model.model.embed_tokens.weight.mul_(2),
        lambda model, optimizer, **_: optimizer.param_groups[0]["params"].extend(
            first(model).requires_grad_().parameters()
        ),
    ],
    ids=["element", "data", "an element of data", "rebound", "setting", "embedding", "thawed"],
)
def test_a_change_in_the_middle_of_a_window_takes_effect_at_once(change):
    load = loader()
    assert_identical(*(train(load(), ours, tiny.on("step_end", change, 3)) for ours in (streamed(), FreezeTopN(4))))


def test_the_window_grows_with_the_time_that_a_copy_takes(monkeypatch):
    def tokens_to_hide(delay):
        slow_link(monkeypatch, delay=delay)
        return streamer_of(train(loader()(), streamed(), max_steps=1).model).cost.tokens_to_hide_a_copy

    assert tokens_to_hide(0.3) > tokens_to_hide(0) > 0


@pytest.mark.parametrize(("tokens_to_hide_a_copy", "expected_passes"), [(1, 11), (10**5, 3)])
def test_a_window_has_the_tokens_that_hide_a_copy(tokens_to_hide_a_copy, expected_passes, monkeypatch):
    monkeypatch.setattr(sweep_sizes, "window_tokens", REAL_WINDOW_TOKENS)
    monkeypatch.setattr(sweep_sizes, "_LEAST_WINDOW_TOKENS", 1)
    monkeypatch.setattr(CopyCost, "tokens_to_hide_a_copy", tokens_to_hide_a_copy)
    assert passes(train(loader()(), streamed()).model) == expected_passes


def test_an_interrupt_leaves_no_thread_and_no_lent_weight_and_the_run_resumes(monkeypatch):
    load, calls = loader(), iter(range(99))
    slow_link(monkeypatch)
    subject, saving = load(), dict(save_strategy="steps", save_steps=3)
    before = list(map(id, subject.parameters()))

    def interrupt(*_):
        if next(calls) == 8:
            raise KeyboardInterrupt

    trust(monkeypatch, __name__)
    subject.model.layers[1].mlp.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt), tiny.warned():
        train(subject, streamed(cache_dir="cache", cache_size=1), **saving)
    assert not our_threads() and list(map(id, subject.parameters())) == before
    resumed = train(load(), streamed(), resume="out/checkpoint-3", **saving)
    tiny.assert_same_weights(resumed.model, train(load(), FreezeTopN(4)).model)
