"""Under accumulation, each streamed layer is copied twice a step, and the gradients are the resident run's."""

import random
from itertools import cycle

import pytest
import torch

from helpers import lookalikes, tiny
from helpers.batches import padding, ragged
from helpers.models import from_bf16
from helpers.streaming import (
    ACCUMULATING,
    CHECKPOINTING,
    assert_close,
    loader,
    lora,
    our_threads,
    passes,
    passes_in_each_step,
    run_both,
    slow_link,
    streamed,
    streamer_of,
    train,
    trust,
)
from hf_freeze import FreezeError, FreezeTopN
from hf_freeze.schedule import needless_products, sweep_sizes
from hf_freeze.schedule.sweep_sizes import batches_in_first_sweep
from hf_freeze.storage import host_memory
from hf_freeze.storage.copy_cost import CopyCost

AS_IT_IS_CALLED = "loaded as it is called"


@pytest.mark.parametrize(
    ("kind", "targets", "sizes"),
    [
        ("llama", ["q_proj", "down_proj"], {}),
        ("mixtral", ["q_proj"], {}),
        ("gemma2", ["q_proj"], {"sliding_window": 3}),
        ("mamba", ["in_proj"], {}),
        ("gpt2", ["c_attn"], {}),
    ],
)
@pytest.mark.smoke
def test_lora_on_every_layer_copies_each_twice_a_step(kind, targets, sizes, capsys):
    mode = "reentrant" if kind in ("gemma2", "gpt2") else "non-reentrant"
    run, twin = run_both(lora(kind, targets, sizes), **tiny.checkpointing(mode))
    assert_close(run, twin)
    # The first step has the control pass too. The last two of six layers stay for the turn to backward, and the first
    # two for the next step if they cannot have been edited: in their file, or lazy.
    assert run.passes[0] == pytest.approx(3 - 2 / 6, abs=0.01)
    assert run.passes[1:] == pytest.approx([2 - (2 if tiny.GPU else 4) / 6] * 3, abs=0.35 * (not tiny.GPU) + 0.01)
    assert AS_IT_IS_CALLED not in capsys.readouterr().err


def packed(batch):
    ids = torch.cat([sample["input_ids"] for sample in batch])[None]
    positions = torch.cat([torch.arange(len(sample["input_ids"])) for sample in batch])[None]
    return {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}


@pytest.mark.parametrize(
    "changes",
    [
        {"collator": packed},
        {"collator": padding("left")},
        {"max_grad_norm": 0.01},
        {"label_smoothing_factor": 0.1},
        {"gradient_accumulation_steps": 2, "data": ragged(16)},
        {"eval_data": ragged(4, seed=1), "eval_strategy": "steps", "eval_steps": 1},
    ],
    ids=["packed", "left padding", "clipping", "smoothing", "two", "evaluating"],
)
def test_kinds_of_batches_and_steps(changes):
    run, twin = run_both(lora(), **changes)
    assert_close(run, twin)
    torch.testing.assert_close(tiny.losses(run, "grad_norm"), tiny.losses(twin, "grad_norm"))
    assert run.passes[-1] <= (3 if "eval_data" in changes else 2)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.card)])
def test_mixed_precision_and_the_loss_scaler(precision):
    run, twin = run_both(lora(), **{precision: True})
    assert_close(run, twin)
    assert max(run.passes[1:]) <= 2
    if precision == "fp16":
        assert run.accelerator.scaler.get_scale() == twin.accelerator.scaler.get_scale() > 1


def test_a_step_that_overflows_is_skipped_as_in_the_resident_run():
    if not tiny.GPU:
        pytest.skip("the loss scaler needs a card")

    def with_huge_scale(optimizer, **_):
        optimizer.scaler._scale.fill_(2.0**40)

    run, twin = run_both(lora(), callbacks=[tiny.on("step_end", with_huge_scale, 1)], fp16=True)
    tiny.assert_same_run(run, twin, 1e-6)
    assert run.accelerator.scaler.get_scale() == twin.accelerator.scaler.get_scale() == 2.0**37


@pytest.mark.parametrize("window_tokens", [1, 10**6])
@pytest.mark.parametrize("options", [{}, {"trainable_dtype": "float32"}, {"cache_dir": "cache"}])
def test_spaced_layers_and_a_prefix_that_runs_ahead_where_that_saves_copies(window_tokens, options, monkeypatch):
    monkeypatch.setattr(sweep_sizes, "window_tokens", lambda _: window_tokens)
    dtype = torch.bfloat16 if "trainable_dtype" in options else torch.float32
    tiny.model(num_hidden_layers=6).to(dtype).save_pretrained("base")

    def load():
        return tiny.AutoModelForCausalLM.from_pretrained("base", dtype="auto")

    run, twin = run_both(load, 0, {"train_every": 3, **options}, max_steps=6)
    assert_close(run, twin)
    # Layers 0 and 1 are the prefix, and 3 and 4 are crossed. An epoch has two steps.
    has_copied_prefix = [count > 0.5 for count in run.passes[-2:]]
    assert has_copied_prefix == ([False, False] if "cache_dir" in options else [True, window_tokens == 1])


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_that_train_get_their_gradient(tied):
    load = loader(tie_word_embeddings=tied)

    def build():
        subject = tiny.with_lora(load())
        subject.get_input_embeddings().requires_grad_()
        return subject

    run, twin = run_both(build)
    assert_close(run, twin)
    assert any("embed_tokens" in name for name in run.gradients[-1]) and run.passes[-1] <= 2


def test_narrowed_weights_beside_streamed_ones():
    run, twin = run_both(lambda: tiny.with_lora(from_bf16()), bf16=True)
    assert_close(run, twin)
    assert run.passes[-1] <= 2


@pytest.mark.parametrize(
    ("kind", "method"), [("mixtral", "lora"), ("qwen2_moe", "lora"), ("qwen3_moe", "spaced"), ("olmoe", "last")]
)
def test_a_routers_auxiliary_loss(kind, method):
    def build(coefficient=1.0):
        subject = tiny.model(kind, output_router_logits=True, router_aux_loss_coef=coefficient)
        return tiny.with_lora(subject) if method == "lora" else subject

    n, options = {"lora": (0, {}), "spaced": (0, {"train_every": 2}), "last": (3, {})}[method]
    run, twin = run_both(build, n, options)
    assert_close(run, twin)
    assert run.passes[-1] <= {"lora": 2, "spaced": 1.5, "last": 1}[method]
    without = train(build(0.0), FreezeTopN(n, lint=False, **options), **ACCUMULATING, **CHECKPOINTING)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(without.gradients[0], twin.gradients[0])


def test_a_router_that_is_thawed_in_mid_run_gets_its_auxiliary_gradient():
    def thaw(model, optimizer, **_):
        optimizer.param_groups[0]["params"] += model.model.layers[1].requires_grad_().parameters()

    def build():
        return tiny.model("mixtral", output_router_logits=True, router_aux_loss_coef=1.0)

    assert_close(*run_both(build, 2, callbacks=[tiny.on("step_end", thaw, 1)], max_steps=2))


def test_an_epoch_that_a_callback_ends_in_mid_step_keeps_its_gradients():
    def end_epoch(control, **_):
        control.should_epoch_stop = next(is_last)

    evaluating = dict(eval_data=ragged(2), eval_strategy="epoch", callbacks=[tiny.on("step_begin", end_epoch)])
    is_last = cycle([True, False, False])
    assert_close(*run_both(lora(), **evaluating))


def test_small_ragged_batches_that_fill_their_room_to_an_odd_byte(monkeypatch):
    monkeypatch.setattr("hf_freeze.storage.pinning._starts_that_fit", lambda *_: [])
    assert_close(*run_both(lora(), 2, data=ragged(30), per_device_train_batch_size=1, max_steps=3))


class SeededLikeSweeps(tiny.Trainer):
    """Draws each micro-batch's dropout from the seed that a sweep gives it, and is otherwise plain."""

    calls = 0

    def training_step(self, *args, **kwargs):
        position, self.calls = self.calls % self.args.gradient_accumulation_steps, self.calls + 1
        torch.manual_seed(abs(hash(((self.args.seed, 0, self.state.global_step), position, 1))))
        return super().training_step(*args, **kwargs)


@pytest.mark.parametrize("n", [0, 3])
@pytest.mark.parametrize("changes", [{}, {"neftune_noise_alpha": 5.0}])
def test_with_dropout_the_gradients_are_those_of_a_run_that_recomputes_nothing(n, changes):
    build = lora(sizes={"attention_dropout": 0.2}, lora_dropout=0.5)
    settings = {**ACCUMULATING, "data": ragged(16), **changes}
    counts, counting = passes_in_each_step()
    run = train(build(), streamed(n), counting, **settings, **CHECKPOINTING)
    assert_close(run, train(build(), FreezeTopN(n, lint=False), kind=SeededLikeSweeps, **settings))
    assert counts[-1] <= (1.5 if n else 2)


def test_every_micro_batch_has_its_own_masks_and_is_computed_again_with_them(monkeypatch):
    trust(monkeypatch, __name__)
    subject, masks = lora(lora_dropout=0.5)(), {False: [], True: []}

    def note(_module, _args, output):
        masks[torch.is_grad_enabled()].append((output == 0).cpu())

    dropout = subject.base_model.model.model.layers[2].self_attn.q_proj.lora_dropout["default"]
    dropout.register_forward_hook(note)
    watching = tiny.on("step_end", lambda **_: [of_pass.clear() for of_pass in masks.values()], 1)
    same_samples = dict(data=tiny.samples(1) * 24, collator=None, max_steps=3)
    train(subject, streamed(0), watching, **{**ACCUMULATING, **same_samples}, **CHECKPOINTING)
    assert len(masks[False]) == len({mask.numpy().tobytes() for mask in masks[False]}) == 8
    torch.testing.assert_close(masks[True], masks[False])


@pytest.mark.parametrize("gpu_memory", [None, "8GB"], ids=["crossed layers streamed", "crossed layers kept"])
def test_a_run_with_dropout_resumes_exactly(gpu_memory):
    build, options = lora(lora_dropout=0.5), {"gpu_memory": gpu_memory} if gpu_memory else {}
    settings = {**ACCUMULATING, **CHECKPOINTING, "save_strategy": "steps", "save_steps": 2}
    counts, counting = passes_in_each_step()
    whole = train(build(), streamed(3, **options), counting, **settings)
    resumed = train(build(), streamed(3, **options), resume="out/checkpoint-2", folder="again", **settings)
    tiny.assert_same_weights(resumed.model, whole.model)
    assert counts[-1] <= (1 if gpu_memory else 1.5)


def test_a_host_without_room_for_all_gets_as_few_sweeps_as_fit(monkeypatch, capsys):
    one_batch = 2 * 10 * 32 * 4 * (6 + 2)
    monkeypatch.setattr(host_memory, "room", lambda: 3.5 * one_batch / host_memory.PINNABLE_SHARE)
    run, twin = run_both(lora(), data=tiny.samples(16), collator=None, gradient_accumulation_steps=8, max_steps=2)
    assert_close(run, twin)
    assert 4 <= run.passes[-1] <= 2 * 3 and capsys.readouterr().err.count("in groups") == 1


def test_sweeps_are_as_few_as_fit_and_about_equal():
    draw = random.Random(0)
    for _ in range(300):
        sizes, room = [draw.randint(1, 9) for _ in range(draw.randint(1, 20))], draw.randint(9, 60)
        fewest, filled = 1, 0
        for n_bytes in sizes:
            fewest, filled = (fewest, filled + n_bytes) if filled + n_bytes <= room else (fewest + 1, n_bytes)
        for _ in range(fewest):
            count = batches_in_first_sweep(sizes, room)
            assert count and sum(sizes[:count]) <= room
            sizes = sizes[count:]
        assert not sizes
    assert batches_in_first_sweep([1] * 16, 15) == 8 and batches_in_first_sweep([5, 1], 4) == 0


@pytest.mark.parametrize("pins", [False, True])
def test_no_activation_is_used_before_its_copy_has_arrived(pins, monkeypatch):
    link = slow_link(monkeypatch, pins, delay=0.001)
    run, twin = run_both(lora(), max_steps=2)
    assert_close(run, twin)
    assert link.most_alive == 2 * streamer_of(run.model).cost.timed_layer_bytes
    assert link.threads == (set() if pins else {"hf_freeze-stream"}) and not our_threads()


def test_a_model_with_its_own_checkpointing_and_the_sequence_first(monkeypatch):
    trust(monkeypatch, lookalikes.__name__)
    run, twin = run_both(lookalikes.chatglm, 0, {"train_every": 2}, data=tiny.samples(14), collator=None)
    assert_close(run, twin)
    assert run.passes[-1] <= 1.5


def first_lora_layer(model):
    return model.base_model.model.model.layers[0].self_attn.q_proj


CHANGES = {
    "scale": lambda model, **_: first_lora_layer(model).scaling.update(default=7.0),
    "frozen weight": lambda model, **_: first_lora_layer(model).base_layer.weight.data[3, 5].add_(1),
    "weight": lambda model, **_: first_lora_layer(model).lora_A["default"].weight.detach().mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_takes_effect(change):
    run, twin = run_both(lora(), callbacks=[tiny.on("step_end", CHANGES[change], 2)])
    assert_close(run, twin)
    assert run.passes[-1] <= 2


def test_if_known_code_changes_a_layer_within_a_step_the_run_stops(monkeypatch):
    trust(monkeypatch, __name__, tiny.__name__)
    with pytest.raises(FreezeError, match="between two micro-batches"):
        run_both(lora(), callbacks=[tiny.on("substep_end", CHANGES["scale"], 2)])
    assert not our_threads()


def test_an_evaluations_batches_share_one_copy_of_every_layer(monkeypatch):
    monkeypatch.setattr(sweep_sizes, "window_tokens", lambda _: 10**6)
    run, twin = run_both(lora(), n=2, max_steps=1, per_device_eval_batch_size=1)
    before = passes(run.model)
    assert run.evaluate(ragged(12))["eval_loss"] == twin.evaluate(ragged(12))["eval_loss"]
    assert passes(run.model) - before == pytest.approx(2)  # with the control pass


@pytest.mark.parametrize(
    ("kind", "targets", "skipped"),
    [
        ("llama", ["q_proj", "down_proj"], ["mlp.down_proj.base_layer"]),
        ("phi", ["q_proj"], ["self_attn.dense", "mlp.fc2"]),
        ("gemma2", ["q_proj"], []),  # a norm follows
    ],
)
def test_backward_leaves_out_the_products_that_only_add_to_a_layers_result(kind, targets, skipped, monkeypatch):
    def noting(forward, *args):
        seen.add(forward.__self__)
        return without_product(forward, *args)

    seen, without_product = set(), needless_products._without_product
    monkeypatch.setattr(needless_products, "_without_product", noting)
    run, twin = run_both(lora(kind, targets), max_steps=2)
    assert_close(run, twin)
    layer = run.model.base_model.model.model.layers[3]
    assert [name for name, module in layer.named_modules() if module in seen] == skipped


@pytest.mark.parametrize(("accumulated", "is_advised"), [(1, True), (4, True), (5, False)])
def test_the_run_says_which_accumulation_hides_the_copies(accumulated, is_advised, monkeypatch, capsys):
    monkeypatch.setattr(CopyCost, "tokens_to_hide_a_copy", 90)
    settings = dict(data=tiny.samples(), collator=None, gradient_accumulation_steps=accumulated, max_steps=2)
    train(lora()(), streamed(0), **settings, **CHECKPOINTING)
    assert capsys.readouterr().err.count("gradient_accumulation_steps=5 would hide it") == is_advised
