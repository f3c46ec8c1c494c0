"""Trainable layers that do not fit live on the host, and train exactly as they would on the device."""

import hashlib
import math
import shutil
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from transformers import Adafactor, Trainer

from helpers import card, tiny, users_code
from helpers.batches import ragged
from helpers.streaming import (
    ACCUMULATING,
    CHECKPOINTING,
    KEEPING_NOTHING,
    assert_close,
    assert_identical,
    loader,
    passes_in_each_step,
    streamer_of,
    train,
)
from hf_freeze import FreezeError, FreezeTopN, lazy_weights, plan_memory, verify_checkpoint
from hf_freeze.models.lazy_weight import is_lazy
from hf_freeze.storage import host_memory
from hf_freeze.updates.stepping_in_parts import SteppingInParts

# The first step's gradients are clipped.
RUN = dict(ACCUMULATING, **CHECKPOINTING, max_steps=3, optim="adamw_torch", learning_rate=1e-2, max_grad_norm=0.3)
SAVING = dict(save_strategy="steps", save_steps=2, max_steps=4)
WIDE = dict(hidden_size=128, intermediate_size=640)  # its matrices are stepped in slices


def on_host(n=0, **options):
    return FreezeTopN(n, stream_weights=True, lint=False, **{"gpu_memory": KEEPING_NOTHING, **options})


def resident(n=0, **options):
    options.pop("gpu_memory", None)
    rounding = {} if "trainable_dtype" in options else {"rounding": "stochastic"}
    return FreezeTopN(n, lint=False, **rounding | options)


def in_bf16(kind="llama", **sizes):
    tiny.model(kind, num_hidden_layers=4, **sizes).bfloat16().save_pretrained("base")
    return lambda: tiny.with_one_kernel(tiny.AutoModelForCausalLM.from_pretrained("base", dtype="auto"))


def layers_on_host(subject):
    streamer = streamer_of(subject)
    layers = list(streamer.layers.values()) if streamer else []
    return sum(not streamer.trained.isdisjoint(layer.weights) for layer in layers)


def assert_twins(build, n=0, options=None, callbacks=(), **changes):
    """Train on the host and on the device, compare the two runs, and return the first."""
    settings, options = RUN | changes, options or {}
    counts, noting = [], tiny.on("step_end", lambda model, **_: counts.append(layers_on_host(model)))
    run = train(build(), on_host(n, **options), noting, *callbacks, **settings)
    twin = train(build(), resident(n, **options), *callbacks, **settings)
    assert all(counts)
    assert_identical(run, twin)
    assert tiny.losses(run, "grad_norm") == tiny.losses(twin, "grad_norm")
    states = [trainer.optimizer.state_dict()["state"] for trainer in (run, twin)]
    torch.testing.assert_close(*states, rtol=0, atol=0, check_device=False)
    return run


@pytest.mark.smoke
@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_torch", "adafactor", "sgd", "adagrad", "adamw_bnb_8bit"])
@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_each_optimizer_gives_the_resident_bits(optim, dtype):
    if "bnb" in optim:
        pytest.importorskip("bitsandbytes")
    load = in_bf16(**WIDE) if dtype == "bf16" else loader(num_hidden_layers=4, **WIDE)
    run = assert_twins(load, 2, {"gpu_memory": "2MB"}, optim=optim)
    assert tiny.losses(run, "grad_norm")[0] > RUN["max_grad_norm"]
    large = [value for state in run.optimizer.state.values() for value in state.values() if torch.is_tensor(value)]
    assert all(value.is_cpu for value in large if value.numel() > WIDE["hidden_size"])


CASES = {
    "everything": (loader, 0, {}, {}),
    "a tied head": (lambda: loader(tie_word_embeddings=True), 0, {}, {"gradient_accumulation_steps": 1}),
    "spaced layers": (loader, 1, {"train_every": 2}, {}),
    "part of each layer": (loader, 1, {"also": "down_proj"}, {}),
    "a mixture with its router's loss": (lambda: loader("mixtral", output_router_logits=True), 2, {}, {}),
    "no accumulation": (loader, 2, {}, {"gradient_accumulation_steps": 1}),
    "no clipping": (loader, 2, {}, {"max_grad_norm": 0}),
    "autocast": (loader, 2, {}, {"bf16": True}),
    "rounding to nearest": (in_bf16, 1, {"rounding": "nearest"}, {}),
    "masters": (in_bf16, 1, {"trainable_dtype": "float32"}, {"bf16": True}),
    "masters that bring their own autocast": (in_bf16, 0, {"trainable_dtype": "float32"}, {}),
    "evaluation": (loader, 2, {}, {"eval_data": ragged(5), "eval_strategy": "steps", "eval_on_start": True}),
    "another kind of layer": (lambda: loader("gpt2"), 1, {}, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_kinds_of_runs(case):
    make_loader, n, options, changes = CASES[case]
    assert_twins(make_loader(), n, options, **changes)


def test_a_tied_head_differs_only_by_the_order_of_its_sum():
    load, settings = loader(tie_word_embeddings=True), RUN | dict(optim="sgd")
    run = train(load(), on_host(), **settings)
    assert layers_on_host(run.model) == 6
    assert_close(run, train(load(), resident(), **settings))


@pytest.mark.card
@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adamw_torch"])
@pytest.mark.parametrize("overflows", ["by itself", "on the host alone"])
def test_the_scaler_of_fp16_skips_the_same_steps(optim, overflows):
    def overflow(model, **_):
        model.model.layers[3].mlp.up_proj.weight.grad[0, 0] = torch.inf

    def trained(freezing):
        callbacks = [] if overflows == "by itself" else [tiny.on("substep_end", overflow, step=1)]
        run = tiny.trainer(load(), freezing, *callbacks, **settings)
        run.accelerator.scaler = torch.amp.GradScaler(init_scale=2.0**21 if overflows == "by itself" else 2.0)
        run.train()
        return run

    load, settings = loader(), RUN | dict(fp16=True, optim=optim, max_steps=6, data=None)
    run, twin = trained(on_host(2)), trained(resident(2))
    assert layers_on_host(run.model) == 4
    tiny.assert_same_run(run, twin)
    skipped = [not math.isfinite(norm) for norm in tiny.losses(run, "grad_norm")]
    assert (
        any(skipped) and not all(skipped) and run.accelerator.scaler.get_scale() == twin.accelerator.scaler.get_scale()
    )


@pytest.mark.parametrize("mode", ["reentrant", "non-reentrant"])
def test_with_no_sweep_the_gradients_are_summed_on_the_host(mode, capsys):
    class Regularizing(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return super().compute_loss(model, inputs, *args, **kwargs) + model.model.norm.weight.sum()

    assert_twins(loader(), 2, kind=Regularizing, **tiny.checkpointing(mode))
    assert "compute_loss is code of your own" in capsys.readouterr().err


@pytest.mark.parametrize("loss", users_code.LOSSES)
def test_a_loss_of_the_users_own(loss):
    load, settings = loader(), RUN | dict(kind=users_code.trainer_with(users_code.LOSSES[loss]), optim="sgd")
    run = train(load(), on_host(2), **settings)
    assert layers_on_host(run.model) == 4
    tiny.assert_same_run(run, train(load(), resident(2), **settings), 1e-6)


@pytest.mark.parametrize("hook_module", [__name__, "axolotl.utils.freeze"])
def test_a_hook_on_a_weight_changes_its_gradient(hook_module):
    def first_row_only(gradient):
        return torch.cat([gradient[:1], 0 * gradient[1:]])

    def build():
        subject = load()
        subject.model.layers[3].mlp.up_proj.weight.register_hook(hook)
        return subject

    load, hook = loader(), type(first_row_only)(first_row_only.__code__, {"__name__": hook_module, "torch": torch})
    assert_twins(build, 2)


@pytest.mark.skipif(not hasattr(Trainer, "_clip_grad_norm"), reason="this Trainer clips inside its loop")
def test_gradients_that_are_edited_just_before_the_clipping_count_in_its_norm():
    class Editing(Trainer):
        def _clip_grad_norm(self, model):
            model.model.layers[3].mlp.up_proj.weight.grad.data[0] += 1
            return super()._clip_grad_norm(model)

    assert_twins(loader(), 2, kind=Editing)


def test_a_step_in_several_sweeps_sums_in_the_usual_order(monkeypatch, capsys):
    monkeypatch.setattr(host_memory, "room_to_pin", lambda *_, **__: 40_000)
    assert_twins(loader(), 2)
    assert "go through the layers in groups" in capsys.readouterr().err


def test_callbacks_see_and_change_the_current_weights_and_gradients():
    def edit(model, **_):
        weight = model.model.layers[5].mlp.up_proj.weight
        weight.grad[0] = 0
        weight.data[1] += 0.1
        kept.append(weight.grad)

    kept = []
    assert_twins(loader(), 2, callbacks=[tiny.on("pre_optimizer_step", edit)])
    torch.testing.assert_close(kept[:3], kept[3:], rtol=0, atol=0, check_device=False)


@pytest.mark.card
def test_a_sweep_copies_each_layer_twice_and_sends_its_gradient_once():
    def note(**_):
        sent.append(card._counters.bytes_out)

    subject, sent, (counts, counting) = loader(**WIDE)(), [], passes_in_each_step()
    layers = sum(weight.nbytes for weight in subject.model.layers.parameters())
    callbacks = counting, tiny.on("step_begin", note), tiny.on("pre_optimizer_step", note)
    tiny.train(
        subject,
        on_host(gpu_memory="2MB"),
        *callbacks,
        **RUN | dict(max_grad_norm=0, data=tiny.samples(24), collator=None),
    )
    assert counts[1:] == [2, 2] and layers < sent[-1] - sent[-2] < 1.2 * layers


@pytest.mark.card
def test_a_model_trains_on_a_card_that_is_smaller_than_its_weights():
    subject = loader(num_hidden_layers=16, **WIDE)()
    capacity = sum(weight.nbytes for weight in subject.parameters()) * 3 // 4
    with card.measured(capacity):
        run = tiny.train(subject, FreezeTopN(0, stream_weights=True, lint=False), **RUN | SAVING | dict(data=None))
        run.train(resume_from_checkpoint="out/checkpoint-2")
    assert tiny.losses(run)[-1] < tiny.losses(run)[0]


@pytest.mark.card
def test_what_fits_stays_on_the_card_and_the_planner_knows_how_much(capsys):
    load, shape = loader(num_hidden_layers=8, **WIDE), dict(gradient_accumulation_steps=2, optim="adamw_torch_fused")
    planned = dict(seq_len=10, stream_weights=True, gradient_checkpointing=True, per_device_train_batch_size=2, **shape)
    least, whole = (plan_memory("base", gpu_memory=size, **planned).total for size in ("2MB", "80GB"))
    counts, from_the_first_step = [], tiny.on("train_begin", lambda **_: torch.cuda.reset_peak_memory_stats())
    for needed in (least, (least + whole) / 2, whole + 2**20):
        limit = int(needed / 0.9)
        with card.measured() as usage:
            run = tiny.train(load(), on_host(gpu_memory=limit), from_the_first_step, **shape, **CHECKPOINTING)
        plan = plan_memory("base", gpu_memory=limit, **planned)
        assert 0.8 * plan.peak_tensor_bytes < usage.peak < 1.05 * plan.peak_tensor_bytes
        counts.append(layers_on_host(run.model))
        del run
    assert counts[0] == 8 and 0 < counts[1] < 8 and counts[2] == 0


@pytest.mark.smoke
@pytest.mark.parametrize("first, second", [(on_host, resident), (resident, on_host), (on_host, on_host)])
@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adafactor", "adamw_bnb_8bit"])
def test_either_kind_of_run_resumes_the_others_checkpoint(first, second, optim):
    if "bnb" in optim:
        pytest.importorskip("bitsandbytes")
    load, settings = in_bf16(intermediate_size=128), RUN | SAVING | dict(optim=optim)
    digest = hashlib.sha256(Path("base/model.safetensors").read_bytes()).digest()
    whole = train(load(), first(1), **settings)
    assert verify_checkpoint("out/checkpoint-2").verdict == "ok"
    shutil.rmtree("out/checkpoint-4")
    resumed = train(load(), second(1), resume=True, **settings)
    tiny.assert_same_weights(resumed.model, whole.model)
    assert [bool(layers_on_host(run.model)) for run in (whole, resumed)] == [first is on_host, second is on_host]
    assert digest == hashlib.sha256(Path("base/model.safetensors").read_bytes()).digest()


def test_after_an_error_in_mid_step_the_last_checkpoint_resumes_exactly(monkeypatch):
    def step(stepping, part, visit):
        if run.state.global_step == 3 and next(parts_left, None) is None:
            raise KeyboardInterrupt
        usual(stepping, part, visit)

    load, usual, parts_left = in_bf16(**WIDE), SteppingInParts._step, iter(range(3))
    settings = RUN | SAVING | dict(data=tiny.samples(), collator=None)
    run = tiny.trainer(load(), on_host(gpu_memory="2MB"), **settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SteppingInParts, "_step", step)
        run.train()
    run.train(resume_from_checkpoint=True)
    tiny.assert_same_weights(run.model, tiny.train(load(), resident(), folder="twin", **settings).model)


def test_the_best_model_is_loaded_at_the_end():
    best = dict(load_best_model_at_end=True, eval_strategy="steps", eval_steps=2, greater_is_better=True)
    run = assert_twins(loader(), 2, eval_data=ragged(14), metric_for_best_model="loss", **best, **SAVING)
    assert run.state.best_model_checkpoint.endswith("checkpoint-2")
    tiny.assert_same_weights(run.model, tiny.AutoModelForCausalLM.from_pretrained("out/checkpoint-2"))


@pytest.mark.skipif(not tiny.V5, reason="nothing is converted on loading")
def test_a_mixture_loads_lazily_and_its_frozen_experts_stay_so():
    def lazily():
        with lazy_weights():
            return load()

    load, settings = in_bf16("mixtral"), RUN | SAVING
    run = train(lazily(), on_host(2), **settings)
    assert [is_lazy(layer.mlp.experts.gate_up_proj) for layer in run.model.model.layers] == [True, True, False, False]
    assert layers_on_host(run.model) == 2
    assert_identical(run, train(load(), resident(2), folder="twin", **settings))
    tiny.assert_same_weights(train(lazily(), on_host(2), resume="out/checkpoint-2", **settings).model, run.model)


def test_adapters_stay_on_the_device_and_a_module_that_trains_whole_beside_them_does_not():
    load = loader()
    run = assert_twins(lambda: tiny.with_lora(load(), modules_to_save=["mlp"]))
    on_the_host = {name for name, weight in run.model.named_parameters() if weight in streamer_of(run.model).trained}
    assert on_the_host and all("modules_to_save" in name for name in on_the_host)


def with_optimizer(kind, **keywords):
    return lambda *args, **kwargs: Trainer(*args, optimizer_cls_and_kwargs=(kind, {"lr": 0.01, **keywords}), **kwargs)


def making_optimizer(kind):
    class Making(Trainer):
        def create_optimizer(self, *_):
            self.optimizer = self.optimizer or kind([w for w in self.model.parameters() if w.requires_grad], lr=0.01)
            return self.optimizer

    return Making


def with_room_for(layers, monkeypatch):
    """Give the host room for so many wide layers' weights, and return the loader of a model that has six."""
    load = loader(**WIDE)
    layer = sum(weight.nbytes for weight in load().model.layers[0].parameters())
    monkeypatch.setattr(host_memory, "room", lambda: layers * layer)
    return load


@contextmanager
def small_device(capacity=12 * 10**6):
    """Yield the gpu_memory of a device that cannot hold six wide layers and Adam's state."""
    if tiny.GPU and not card.is_installed():
        pytest.skip("this GPU holds them all")
    with card.measured(capacity) if tiny.GPU else nullcontext():
        yield "2MB"


@pytest.mark.parametrize(
    "source, room, settings, advice",
    [
        ("files", 17, {}, r"FreezeTopN\(2\).*or pass --optim adamw_bnb_8bit"),
        ("memory", 13, {}, r"FreezeTopN\(2\)"),
        ("files", 13, {"kind": with_optimizer(torch.optim.SGD, momentum=0.9)}, r"FreezeTopN\(2\).*your own optimizer"),
    ],
)
def test_a_host_that_is_too_small_is_told_what_fits_before_the_first_step(source, room, settings, advice, monkeypatch):
    load = with_room_for(room, monkeypatch)
    build = load if source == "files" else lambda: tiny.model(num_hidden_layers=6, **WIDE)
    with small_device() as limit:
        with pytest.raises(FreezeError, match=f"of CPU RAM.*{advice}"):
            train(build(), on_host(gpu_memory=limit), **RUN, **settings)
        assert layers_on_host(train(build(), on_host(2, gpu_memory=limit), **RUN, **settings).model) == 4


def test_an_evaluation_afterwards_shares_its_copies_on_a_host_that_training_has_filled(monkeypatch, capsys):
    load = with_room_for(25, monkeypatch)
    run = train(load(), on_host(gpu_memory="2MB"), **RUN | dict(max_steps=1))
    monkeypatch.setattr(host_memory, "room", lambda: 10**7)
    run.evaluate(ragged(8))
    assert "loaded as it is called" not in capsys.readouterr().err


def test_an_optimizer_of_ones_own_is_counted_at_its_own_size(monkeypatch):
    load, settings = with_room_for(13, monkeypatch), RUN | dict(kind=with_optimizer(Adafactor, relative_step=False))
    with small_device() as limit:
        assert layers_on_host(train(load(), on_host(gpu_memory=limit), **settings).model) == 6


def test_the_state_that_an_optimizer_starts_with_never_fills_the_device():
    with small_device(6 * 10**6) as limit:
        assert layers_on_host(train(loader(**WIDE)(), on_host(gpu_memory=limit), **RUN | dict(optim="adagrad")).model)


@pytest.mark.card
@pytest.mark.parametrize("obstacle", ["the host", "the optimizer"])
def test_a_low_gpu_memory_stops_no_run_that_the_card_holds(obstacle, monkeypatch):
    load = with_room_for(5 if obstacle == "the host" else 1000, monkeypatch)
    settings = RUN if obstacle == "the host" else RUN | dict(kind=making_optimizer(torch.optim.NAdam))
    assert_identical(train(load(), on_host(2, gpu_memory="2MB"), **settings), train(load(), resident(2), **settings))


@pytest.mark.card
@pytest.mark.parametrize("kind", [with_optimizer(torch.optim.SGD), making_optimizer(torch.optim.SGD)])
def test_a_run_that_fits_thanks_to_its_own_optimizer_is_not_refused(kind):
    with small_device(20 * 10**6):
        assert tiny.losses(train(loader(**WIDE)(), on_host(gpu_memory=None), kind=kind, max_steps=1, weight_decay=0))


@pytest.mark.parametrize("source, room", [("files", 10), ("memory", 5.5)])
def test_auto_freezes_only_what_the_host_has_no_room_for(source, room, monkeypatch):
    load, settings = with_room_for(room, monkeypatch), RUN | dict(optim="sgd")
    build = load if source == "files" else lambda: tiny.model(num_hidden_layers=6, **WIDE)
    planned = dict(seq_len=12, gradient_checkpointing=True, use_cpu=not tiny.GPU, optim="sgd", stream_weights=True)
    least = plan_memory(
        "base", gpu_memory="2MB", gradient_accumulation_steps=4, per_device_train_batch_size=2, **planned
    )
    auto = on_host("auto", gpu_memory=int(least.total / 0.9))
    assert layers_on_host(train(build(), auto, **settings).model) == 4
    monkeypatch.setattr(host_memory, "room", lambda: 2**34)
    assert layers_on_host(train(build(), auto, **settings).model) == 6


def test_a_reference_model_that_follows_the_policy_gets_the_hosts_weights():
    def trained(freezing):
        rows = [{"prompt": "say", "chosen": f" yes {index}", "rejected": " no"} for index in range(8)]
        settings = dict(sync_ref_model=True, ref_model_sync_steps=1, bf16=False, **CHECKPOINTING)
        arguments, data = tiny.arguments(kind=trl.DPOConfig, **settings), datasets.Dataset.from_list(rows)
        parts = dict(train_dataset=data, processing_class=tiny.byte_tokenizer(), callbacks=[freezing])
        run = trl.DPOTrainer(load(), load().to(tiny.DEVICE), arguments, **parts)
        run.train()
        return run.ref_model

    trl, datasets, load = pytest.importorskip("trl"), pytest.importorskip("datasets"), loader()
    tiny.assert_same_weights(trained(on_host(2)), trained(resident(2)))


@pytest.mark.card
@pytest.mark.parametrize(
    "settings, fix",
    [({}, "--gradient_checkpointing"), (CHECKPOINTING | {"kind": with_optimizer(torch.optim.NAdam)}, "Use AdamW")],
)
def test_layers_that_can_neither_be_streamed_nor_fit_are_refused(settings, fix):
    with card.measured(12 * 10**6), pytest.raises(FreezeError, match=fix):
        train(loader(**WIDE)(), on_host(gpu_memory=None), **settings)
