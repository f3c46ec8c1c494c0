"""What a first real GPU and its host would bring: TF32, fused kernels, limits on pinning, and a disk."""

import copy
import os
from functools import partial

import pytest
import torch

from helpers import card, tiny, users_code
from helpers.checkpoints_to_convert import counting_reads
from helpers.streaming import (
    ACCUMULATING,
    CHECKPOINTING,
    assert_close,
    assert_identical,
    loader,
    lora,
    run_both,
    streamed,
    streamer_of,
    train,
)
from hf_freeze import FreezeTopN, lazy_weights, plan_memory
from hf_freeze.storage import host_memory, layer_copy, process_memory
from hf_freeze.storage.weight_sources import Run

pytestmark = pytest.mark.card
WIDE = dict(hidden_size=128, intermediate_size=512, num_hidden_layers=8, num_key_value_heads=4)
LAYER = 4 * (4 * 128 * 128 + 3 * 128 * 512 + 2 * 128)


def pinned_bytes(subject):
    streamer = streamer_of(subject)
    return sum(len(streamer.pinning.pinned_start_of(Run([weight]))) for weight in streamer.weights)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has only the older switch")
def test_tf32_by_the_newer_switch_leaves_sweeps_on():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        run, twin = run_both(lora(), max_steps=2)
    finally:
        torch.backends.cuda.matmul.fp32_precision = "none"
    assert_close(run, twin)
    assert run.passes[-1] <= 2


class KeepingItsWeight(torch.autograd.Function):
    """A product that has the weight on its context, as axolotl's LoRA kernels do."""

    @staticmethod
    def forward(ctx, hidden, weight):
        ctx.weight = weight
        return hidden @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.weight, None


@pytest.mark.parametrize("loss", [None, "calls twice", "takes gradients after a warm-up"])
def test_a_kernel_that_keeps_its_weight_leaves_two_layers_on_the_card(loss):
    def build():
        subject = tiny.with_lora(load())
        for layer in subject.base_model.model.model.layers:
            for linear in (layer.mlp.gate_proj, layer.mlp.up_proj, layer.mlp.down_proj):
                linear.forward = partial(lambda owner, hidden: KeepingItsWeight.apply(hidden, owner.weight), linear)
        return subject

    load, settings = loader(**WIDE), dict(max_steps=2, **CHECKPOINTING)
    if loss:
        settings["kind"] = users_code.trainer_with(users_code.LOSSES[loss])
    with card.measured() as usage:
        run = train(build(), streamed(0, verify=False), **settings)
    assert_identical(run, train(build(), FreezeTopN(0, lint=False), **settings))
    assert usage.peak < 4 * LAYER


def test_without_a_page_map_no_more_is_pinned_than_there_is_room_for(monkeypatch):
    monkeypatch.setattr(process_memory, "can_see_edits", lambda: False)
    monkeypatch.setattr(host_memory, "room", lambda: 3 * LAYER)
    load = loader(**WIDE)
    run = train(load(), streamed(-1), max_steps=1)
    assert_identical(run, train(load(), FreezeTopN(-1), max_steps=1))
    assert LAYER < pinned_bytes(run.model) <= 0.7 * 3 * LAYER


def test_weights_in_memory_are_pinned_before_a_loaders_workers_are_forked(monkeypatch):
    subject, at_each_fork, fork = tiny.model(**WIDE), [], os.fork
    monkeypatch.setattr(os, "fork", lambda: at_each_fork.append(pinned_bytes(subject)) or fork())
    train(subject, streamed(-1), max_steps=1, dataloader_num_workers=1)
    assert at_each_fork == [7 * LAYER]


def test_weights_are_pinned_before_a_first_evaluation_takes_its_room():
    at_evaluation = []
    noting = tiny.on("prediction_step", lambda model, **_: at_evaluation.append(pinned_bytes(model)))
    train(loader(**WIDE)(), streamed(-1), noting, max_steps=1, eval_on_start=True, eval_data=tiny.samples(2))
    assert at_evaluation == [7 * LAYER]


def test_pinning_stops_if_the_memory_that_it_should_free_stays_taken(monkeypatch):
    subject = tiny.model(**WIDE)
    run = tiny.trainer(subject, streamed(-1), max_steps=1)
    monkeypatch.setattr(host_memory, "room", lambda: 4 * LAYER - pinned_bytes(subject))
    run.train()
    assert pinned_bytes(subject) < 4 * LAYER


def test_at_a_cap_on_pinned_memory_we_give_ours_back_and_go_on(monkeypatch, capsys):
    def register(address, n_bytes, flags):
        if sum(taken.values()) + n_bytes > 2 * LAYER:
            return 2
        taken[address] = n_bytes
        return usual.cudaHostRegister(address, n_bytes, flags)

    def check_error(status):
        if status:
            raise RuntimeError("out of memory")

    load, taken, usual = loader(**WIDE), {}, copy.copy(torch.cuda.cudart())
    monkeypatch.setattr(torch.cuda.cudart(), "cudaHostRegister", register)
    monkeypatch.setattr(
        torch.cuda.cudart(), "cudaHostUnregister", lambda at: taken.pop(at) and usual.cudaHostUnregister(at)
    )
    monkeypatch.setattr(torch.cuda, "check_error", check_error)
    monkeypatch.setattr(layer_copy, "STAGING_BYTES", 2**16)
    run = train(load(), streamed(-1), max_steps=2)
    assert_identical(run, train(load(), FreezeTopN(-1), max_steps=2))
    late = streamer_of(run.model).link.pinned_bytes(LAYER)  # as by a thread that had begun before the failure
    assert late.data_ptr() not in taken
    assert sum(taken.values()) <= 8 * 2**16 and "as pinning failed" in capsys.readouterr().err


def test_layers_that_were_kept_in_the_room_that_sweeps_leave_go_back_when_sweeps_end():
    def add_a_hook(model, **_):
        streamed_layers.append(len(getattr(streamer_of(model), "layers", ())))
        model.base_model.model.model.norm.register_forward_hook(lambda *_: None)

    load, streamed_layers = loader(**{**WIDE, "num_hidden_layers": 16, "intermediate_size": 128}), []
    settings = dict(gradient_accumulation_steps=2, per_device_train_batch_size=1)
    shape = dict(seq_len=256, lora_rank=4, lora_targets=["q_proj", "v_proj"], gradient_checkpointing=True, **settings)
    least = plan_memory("base", stream_weights=True, gpu_memory="1MB", padded=False, **shape).total
    settings |= dict(data=tiny.samples(4, length=256), collator=None, max_steps=2, optim="sgd", **CHECKPOINTING)
    callback = tiny.on("step_end", add_a_hook)
    run = train(tiny.with_lora(load()), streamed(0, gpu_memory=int((least + 2**21) / 0.9)), callback, **settings)
    assert_close(run, train(tiny.with_lora(load()), FreezeTopN(0, lint=False), callback, **settings))
    assert streamed_layers[0] < streamed_layers[1]


def test_a_second_trainer_that_freezes_more_takes_layers_back_to_the_host():
    load = loader()
    ours, theirs = (train(load(), freezing, max_steps=1).model for freezing in (streamed(3), FreezeTopN(3)))
    assert_identical(train(ours, streamed(5)), train(theirs, FreezeTopN(5)))
    assert all(weight.is_cpu for weight in ours.model.layers[4].parameters())


@pytest.mark.parametrize("form", ["plain", "edited", "mixtral"])
def test_forward_takes_from_spare_room_what_backward_has_read_from_the_disk(form, monkeypatch):
    def edit(model, **_):
        for layer in model.base_model.model.model.layers:
            layer.mlp.up_proj.weight.data[3, 5] += 1

    def load():
        with lazy_weights():
            return tiny.with_one_kernel(from_files())

    from_files = loader("mixtral" if form == "mixtral" else "llama")
    monkeypatch.setattr("hf_freeze.storage.pinning._starts_that_fit", lambda *_: [])
    monkeypatch.setattr(layer_copy, "STAGING_BYTES", 4096)
    totals, editing = [], [tiny.on("step_end", edit, 2)] * (form == "edited")
    data = [*tiny.samples(16, length=40), *tiny.samples(16, length=48)]
    settings = {**ACCUMULATING, **CHECKPOINTING, "data": data}
    with counting_reads() as reads:
        noting = tiny.on("step_end", lambda model, **_: totals.append((sum(reads), streamer_of(model).bytes_copied)))
        run = train(tiny.with_lora(load()), streamed(0), noting, *editing, **settings)
    assert_close(run, train(tiny.with_lora(load()), FreezeTopN(0, lint=False), *editing, **settings))
    read, copied = (last - first for first, last in zip(totals[0], totals[-1], strict=True))
    assert read < 0.9 * copied
