"""What a run holds on the simulated card, and what it copies there, beside a resident twin."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from helpers import card, tiny
from helpers.streaming import assert_identical, loader, streamed, train, trust
from hf_freeze import FreezeTopN, plan_memory, verify_checkpoint
from hf_freeze.schedule import sweep_sizes

pytestmark = pytest.mark.card
DEPTH = 12
# Wide enough that the weights outweigh the activations.
SIZES = dict(num_hidden_layers=DEPTH, hidden_size=128, intermediate_size=512, num_key_value_heads=4)
LAYER = 4 * (4 * 128 * 128 + 3 * 128 * 512 + 2 * 128)
SHORT = dict(max_steps=4, per_device_train_batch_size=1)


@pytest.fixture(autouse=True)
def whole_epochs(monkeypatch):
    monkeypatch.setattr(sweep_sizes, "window_tokens", lambda _: 10**6)


def measure(build, *callbacks, capacity=card.DEFAULT_CAPACITY, **settings):
    """The run, and what it did with the card."""
    with card.measured(capacity) as usage:
        run = train(build(), *callbacks, **{**SHORT, **settings})
    return run, usage


def in_layers(n_bytes):
    """To the nearest layer. Batches, the head and adapters together are less than half of one."""
    return round(n_bytes / LAYER)


def test_a_streamed_prefix_takes_two_layers_room_and_is_copied_once_a_visit():
    load = loader(**SIZES)
    reference, resident = measure(load, FreezeTopN(-1, lint=False))
    run, usage = measure(load, streamed(-1))
    assert_identical(run, reference)
    assert usage.peak <= resident.peak - (DEPTH - 1 - 2) * LAYER
    # The layer that trains, and the others for the control pass and for one sweep.
    assert in_layers(usage.bytes_in) == 1 + 2 * (DEPTH - 1)


@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant"])
def test_streamed_lora_fits_where_the_resident_run_does_not_and_copies_no_weight_back(mode):
    def build():
        return tiny.with_lora(load())

    load, settings = loader(**SIZES), tiny.checkpointing(mode)
    with pytest.raises(torch.OutOfMemoryError):
        measure(build, FreezeTopN(0), capacity=4 * LAYER, **settings)
    run, usage = measure(build, streamed(0, verify=False), capacity=4 * LAYER, **settings)
    assert_identical(run, measure(build, FreezeTopN(0), **settings)[0])
    assert in_layers(usage.bytes_in) == 4 * 2 * DEPTH and in_layers(usage.bytes_out) == 0


def test_on_a_tight_card_no_streamed_layer_stays_beside_the_loss():
    load = loader(**SIZES, vocab_size=8192)
    long = [{"input_ids": ids, "labels": ids} for ids in torch.arange(4 * 256).view(4, 256) % 60 + 3]

    def run_on(capacity):
        settings = dict(data=long, max_steps=2, gradient_accumulation_steps=2, **tiny.checkpointing("non-reentrant"))
        return measure(lambda: tiny.with_lora(load()), streamed(0, verify=False), capacity=capacity, **settings)

    roomy, usage = run_on(card.DEFAULT_CAPACITY)
    tight, _ = run_on(usage.peak - LAYER)
    assert_identical(tight, roomy)


@pytest.mark.skipif(not tiny.V5, reason="transformers 4 does not stack experts")
def test_a_sweeps_experts_take_the_kernel_of_training_which_copies_none_for_each_token():
    def build():
        subject = tiny.model("mixtral", hidden_size=128, intermediate_size=512)
        subject.set_experts_implementation("auto")
        return tiny.with_lora(subject)

    settings = dict(gradient_accumulation_steps=2, max_steps=2, **tiny.checkpointing("non-reentrant"))
    _, resident = measure(build, FreezeTopN(0, lint=False), **settings)
    run, usage = measure(build, streamed(0), **settings)
    assert usage.peak < resident.peak / 2
    assert run.model.config._experts_implementation == "auto"


def test_frozen_layers_between_spaced_ones_stay_off_the_card():
    # On such a card, two layers with no optimizer's state are too small to be streamed themselves.
    load, settings = loader(**SIZES), dict(optim="sgd", **tiny.checkpointing("default"))
    reference, resident = measure(load, FreezeTopN(0, train_every=6, lint=False), **settings)
    run, usage = measure(load, streamed(0, train_every=6, gpu_memory="600MB"), **settings)
    assert_identical(run, reference)
    assert usage.peak <= resident.peak - (DEPTH - 2 - 3) * LAYER
    # Layers 5 and 11 train, 0-4 are swept, and 6-10 travel twice in each of the four steps. Activations add a little.
    assert in_layers(usage.bytes_in) == pytest.approx(2 + 2 * 5 + 4 * 2 * 5, abs=1)


def test_a_cached_epoch_copies_no_weight():
    def copied(epochs):
        freezing = streamed(-1, cache_dir=f"cache{epochs}")
        return measure(load, freezing, max_steps=12 * epochs)[1].bytes_in

    load = loader(**SIZES)
    assert in_layers(copied(3) - copied(1)) == 0


def test_predicted_batches_stay_off_the_card(monkeypatch):
    trust(monkeypatch, __name__)

    class Distilling(tiny.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(inputs["input_ids"], labels=inputs["labels"], use_cache=False).loss + inputs["teacher"].mean()

    rows = [{**row, "teacher": torch.zeros(LAYER // 4)} for row in tiny.samples(40)]
    load = loader(**SIZES)
    settings = dict(kind=Distilling, data=rows, collator=None, remove_unused_columns=False, max_steps=40)
    reference, resident = measure(load, FreezeTopN(-1, lint=False), **settings)
    run, usage = measure(load, streamed(-1), **settings)
    assert_identical(run, reference)
    assert (
        usage.peak < resident.peak and in_layers(usage.bytes_in - resident.bytes_in) <= DEPTH + 4
    )  # with the activations


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
@pytest.mark.parametrize("slim", [False, True])
def test_saves_a_resume_and_the_best_model_need_no_more_of_the_card_than_training(kind, slim):
    load = loader(kind, **{**SIZES, "intermediate_size": 128 if kind == "mixtral" else 512})
    saving = dict(save_strategy="steps", save_steps=2, eval_strategy="steps", eval_steps=2, load_best_model_at_end=True)
    saving |= dict(eval_data=tiny.samples(2), per_device_eval_batch_size=1)
    evaluating = {**saving, "save_strategy": "no", "load_best_model_at_end": False}
    capacity = measure(load, streamed(-1), **evaluating)[1].peak + LAYER
    first, _ = measure(load, streamed(-1, slim_checkpoints=slim), capacity=capacity, **saving)
    resumed, _ = measure(load, streamed(-1), capacity=capacity, resume="out/checkpoint-2", folder="again", **saving)
    with card.measured() as usage:
        resumed.save_model("final")
    assert in_layers(usage.bytes_in) == 0 and verify_checkpoint("final", base="base").findings == []
    tiny.assert_same_weights(AutoModelForCausalLM.from_pretrained("final"), first.model)


def test_an_fp32_model_that_would_not_fit_is_narrowed_before_it_is_placed():
    def build():
        return tiny.model(**SIZES).bfloat16().float()

    reference, _ = measure(lambda: tiny.by_hand(build(), *tiny.llama_prefix(DEPTH - 1)), bf16=True)
    run, usage = measure(build, FreezeTopN(-1, lint=False), capacity=DEPTH * LAYER, bf16=True)
    torch.testing.assert_close(run.gradients, reference.gradients, rtol=0, atol=0)
    assert usage.peak < DEPTH * LAYER


def test_auto_with_streaming_never_places_the_whole_model():
    load = loader(**SIZES)
    shape = dict(seq_len=10, per_device_train_batch_size=1, stream_weights=True)
    limit = plan_memory("base", n=-2, gpu_memory="80GB", **shape).total / 0.9 + LAYER
    run, usage = measure(load, streamed("auto", gpu_memory=int(limit)))
    reference, resident = measure(load, FreezeTopN(-2, lint=False))
    assert_identical(run, reference)
    assert usage.peak <= resident.peak - (DEPTH - 2 - 2) * LAYER


@pytest.mark.parametrize("method", ["lora", "spaced"])
def test_the_cards_peak_does_not_grow_with_accumulation(method, monkeypatch):
    def peak(accumulated):
        settings = dict(gradient_accumulation_steps=accumulated, max_steps=2, **tiny.checkpointing("default"))
        build, spacing = (lambda: tiny.with_lora(load()), 1) if method == "lora" else (load, 4)
        data = tiny.samples(2 * accumulated, length=32)
        return measure(build, streamed(0, train_every=spacing), data=data, collator=None, **settings)[1].peak

    monkeypatch.setattr(sweep_sizes, "window_tokens", lambda _: 1)
    load = loader(**{**SIZES, "num_hidden_layers": 8})
    assert peak(16) <= 1.02 * peak(4)
