"""Under accumulation, each streamed layer is copied twice a step, and the gradients are the resident run's."""

import random

import pytest
import torch
from transformers import Trainer

from helpers import lookalikes, tiny
from helpers.batches import padding, ragged
from helpers.models import from_bf16, llava, with_images
from helpers.streaming import (
    assert_close,
    loader,
    our_threads,
    passes_in_each_step,
    slow_link,
    streamed,
    streamer_of,
    train,
)
from hf_freeze import FreezeError, FreezeTopN
from hf_freeze.schedule.run_ahead import RunAhead
from hf_freeze.schedule.sweep_sizes import batches_in_first_sweep
from hf_freeze.storage import host_memory
from hf_freeze.storage.copy_cost import CopyCost

# 14 samples make a step of 4 micro-batches and a short one of 3.
ACCUMULATING = dict(gradient_accumulation_steps=4, max_steps=4, data=ragged(14), optim="sgd", learning_rate=0.1)
CHECKPOINTING = tiny.checkpointing("non-reentrant")
AS_IT_IS_CALLED = "loaded as it is called"


def run_both(build, n=0, options=None, callbacks=(), **changes):
    """A streamed run that also has `passes`, those of each step, and its resident twin."""
    settings, options = {**ACCUMULATING, **CHECKPOINTING, **changes}, options or {}
    passes, counting = passes_in_each_step()
    run = train(build(), streamed(n, **options), counting, *callbacks, **settings)
    run.passes = passes
    return run, train(build(), FreezeTopN(n, lint=False, **options), *callbacks, **settings)


def lora(kind="llama", targets=("q_proj", "v_proj"), sizes=None, **settings):
    load = loader(kind, **sizes or {})
    return lambda: tiny.with_lora(load(), targets, **settings)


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
    # The run's first micro-batch goes by itself.
    assert run.passes == [4, 2, 2, 2] and AS_IT_IS_CALLED not in capsys.readouterr().err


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
    assert run.passes[-1] == (3 if "eval_data" in changes else 2)


@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp16", marks=pytest.mark.card)])
def test_mixed_precision_and_the_loss_scaler(precision):
    run, twin = run_both(lora(), **{precision: True})
    assert_close(run, twin)
    assert run.passes[1:] == [2, 2, 2]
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
    monkeypatch.setattr(RunAhead, "window_tokens", lambda _: window_tokens)
    dtype = torch.bfloat16 if "trainable_dtype" in options else torch.float32
    tiny.model(num_hidden_layers=6).to(dtype).save_pretrained("base")

    def load():
        return tiny.AutoModelForCausalLM.from_pretrained("base", dtype="auto")

    run, twin = run_both(load, 0, {"train_every": 3, **options}, max_steps=6)
    assert_close(run, twin)
    # Layers 0 and 1 are the prefix, and 3 and 4 are crossed. An epoch has two steps.
    if "cache_dir" in options:
        assert run.passes[-2:] == [1, 1]
    else:
        assert run.passes[-2:] == ([1.5, 1.5] if window_tokens == 1 else [1.5, 1])


@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_that_train_get_their_gradient(tied):
    load = loader(tie_word_embeddings=tied)

    def build():
        subject = tiny.with_lora(load())
        subject.get_input_embeddings().requires_grad_()
        return subject

    run, twin = run_both(build)
    assert_close(run, twin)
    assert any("embed_tokens" in name for name in run.gradients[-1]) and run.passes[-1] == 2


def test_narrowed_weights_beside_streamed_ones():
    run, twin = run_both(lambda: tiny.with_lora(from_bf16()), bf16=True)
    assert_close(run, twin)
    assert run.passes[-1] == 2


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
    assert run.passes[-1] == pytest.approx({"lora": 2, "spaced": 1.5, "last": 1}[method])
    without = train(build(0.0), FreezeTopN(n, lint=False, **options), **ACCUMULATING, **CHECKPOINTING)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(without.gradients[0], twin.gradients[0])


class SeededLikeSweeps(tiny.Trainer):
    """Draws each micro-batch's dropout from the seed that a sweep gives it, and is otherwise plain."""

    calls = 0

    def training_step(self, *args, **kwargs):
        position, self.calls = self.calls % self.args.gradient_accumulation_steps, self.calls + 1
        torch.manual_seed(abs(hash((hash((self.args.seed, 0)), self.state.global_step, position, True))))
        return super().training_step(*args, **kwargs)


@pytest.mark.parametrize("n", [0, 3])
@pytest.mark.parametrize("changes", [{}, {"neftune_noise_alpha": 5.0}])
def test_with_dropout_the_gradients_are_those_of_a_run_that_recomputes_nothing(n, changes):
    build = lora(sizes={"attention_dropout": 0.2}, lora_dropout=0.5)
    settings = {**ACCUMULATING, "data": ragged(16), **changes}
    passes, counting = passes_in_each_step()
    run = train(build(), streamed(n), counting, **settings, **CHECKPOINTING)
    assert_close(run, train(build(), FreezeTopN(n, lint=False), kind=SeededLikeSweeps, **settings))
    assert passes[-1] == pytest.approx(1.5 if n else 2, abs=0.03)


def test_every_micro_batch_has_its_own_masks_and_is_computed_again_with_them():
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
    passes, counting = passes_in_each_step()
    whole = train(build(), streamed(3, **options), counting, **settings)
    resumed = train(build(), streamed(3, **options), resume="out/checkpoint-2", folder="again", **settings)
    tiny.assert_same_weights(resumed.model, whole.model)
    assert passes[-1] == pytest.approx(1 if gpu_memory else 1.5, abs=0.03)


def test_a_host_without_room_for_all_gets_as_few_sweeps_as_fit(monkeypatch, capsys):
    one_batch = 2 * 10 * 32 * 4 * (6 + 2)
    monkeypatch.setattr(host_memory, "room", lambda: 3.5 * one_batch / host_memory.PINNABLE_SHARE)
    run, twin = run_both(lora(), data=tiny.samples(16), collator=None, gradient_accumulation_steps=8, max_steps=2)
    assert_close(run, twin)
    assert run.passes[-1] == 2 * 3 and capsys.readouterr().err.count("in groups") == 1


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
    assert link.threads == {"hf_freeze-stream", "hf_freeze-park"} and not our_threads()


def with_loss(compute):
    """A Trainer class whose loss is `compute(model, inputs)`."""
    return type("Own", (tiny.Trainer,), {"compute_loss": lambda self, model, inputs, **_: compute(model, inputs)})


def test_a_loss_of_the_users_own_with_a_penalty_on_the_weights_is_swept():
    def penalized(model, inputs):
        return model(**inputs).loss + sum(
            weight.square().sum() for weight in model.parameters() if weight.requires_grad
        )

    run, twin = run_both(lora(), kind=with_loss(penalized))
    assert_close(run, twin)
    assert run.passes[-1] == 2


def reading_hidden_states(model, inputs):
    outputs = model(**inputs, output_hidden_states=True)
    return outputs.loss + outputs.hidden_states[2].square().mean()


def flipping(model, inputs):
    ids = inputs["input_ids"].flip(1)
    return model(ids, labels=ids).loss


def flipping_some(model, inputs):
    flipping_some.calls = getattr(flipping_some, "calls", 0) % 14 + 1
    return flipping(model, inputs) if flipping_some.calls == 6 else model(**inputs).loss


def taking_gradients(model, inputs):
    loss, weight = model(**inputs).loss, next(weight for weight in model.parameters() if weight.requires_grad)
    return loss * torch.autograd.grad(loss, weight, retain_graph=True)[0].norm()


def stashing(place):
    """A model one of whose MLPs leaves its result in an attribute or a list, and a loss that reads it there."""
    stash = []

    def build():
        subject = lora()()
        mlp = subject.base_model.model.model.layers[2].mlp

        def forward(module, hidden):
            output = type(module).__base__.forward(module, hidden)
            stash[:] = [output]
            if place == "attribute":
                module.kept = stash[0] = output.detach()
            return output

        mlp.__class__ = type("Stashing", (type(mlp),), {"forward": forward})
        return subject

    return build, {"kind": with_loss(lambda model, inputs: model(**inputs).loss * (1 + 1e4 * stash[0].square().mean()))}


def sharing_out_of_sight():
    subject, shared = lora()(), {}
    layer = subject.base_model.model.model.layers[1]
    subject.get_input_embeddings().register_forward_hook(lambda _, __, out: shared.update(mean=out.detach().mean()))

    def forward(module, hidden):
        return type(module).__base__.forward(module, hidden) + 100 * shared["mean"]

    layer.mlp.__class__ = type("Reading", (type(layer.mlp),), {"forward": forward})
    return subject


class ReadingGradients(tiny.Trainer):
    def training_step(self, model, *args, **kwargs):
        loss = super().training_step(model, *args, **kwargs)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        return loss


def with_two_adapters():
    subject = lora()()
    subject.add_adapter("other", subject.peft_config["default"])
    return subject


def sharing_keys_and_values():
    subject = lora()()
    subject.config.num_kv_shared_layers = 2
    return subject


PLAIN_LOSS = {"kind": with_loss(lambda model, inputs: model(**inputs).loss)}
UNSAFE = {
    "output_hidden_states": lambda: (lora(), {"kind": with_loss(reading_hidden_states)}),
    "made on the fly": lambda: (lora(), {"kind": with_loss(flipping)}),
    "not the batch's own": lambda: (lora(), {"kind": with_loss(flipping_some)}),
    "more than once": lambda: (lora(), {"kind": with_loss(lambda m, inputs: m(**inputs).loss * m(**inputs).loss)}),
    "takes gradients itself": lambda: (lora(), {"kind": with_loss(taking_gradients)}),
    "from inside the layers": lambda: stashing("list"),
    "what the layers keep": lambda: stashing("attribute"),
    "another result": lambda: (sharing_out_of_sight, {}),
    "training_step of your own": lambda: (lora(), {"kind": ReadingGradients}),
    "switch adapters": lambda: (with_two_adapters, PLAIN_LOSS),
    "reuse the keys and values": lambda: (sharing_keys_and_values, {}),
    "given embeddings": lambda: (lambda: tiny.with_lora(llava()), {"data": with_images(), "collator": None}),
}


@pytest.mark.parametrize("reason", UNSAFE)
@pytest.mark.slow
def test_where_it_is_not_known_to_be_safe_each_micro_batch_goes_by_itself_and_one_note_says_why(reason, capsys):
    build, changes = UNSAFE[reason]()
    run, twin = run_both(build, **changes)
    assert_close(run, twin)
    (note,) = [
        line
        for line in capsys.readouterr().err.splitlines()
        if "[stream]" in line and "would hide" in line and AS_IT_IS_CALLED in line
    ]
    assert reason in note and "Each pass moves" in note and run.passes[-1] >= 2 * 3


def test_a_model_with_its_own_checkpointing_and_the_sequence_first():
    run, twin = run_both(lookalikes.chatglm, 0, {"train_every": 2}, data=tiny.samples(14), collator=None)
    assert_close(run, twin)
    assert run.passes[-1] == 1.5


def first_lora_layer(model):
    return model.base_model.model.model.layers[0].self_attn.q_proj


CHANGES = {
    "scale": lambda model, **_: first_lora_layer(model).scaling.update(default=7.0),
    "weight": lambda model, **_: first_lora_layer(model).lora_A["default"].weight.detach().mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_steps_takes_effect_and_one_within_a_step_is_never_silent(change):
    run, twin = run_both(lora(), callbacks=[tiny.on("step_end", CHANGES[change], 2)])
    assert_close(run, twin)
    assert run.passes[-1] == 2
    with pytest.raises(FreezeError, match="between two micro-batches"):
        run_both(lora(), callbacks=[tiny.on("substep_end", CHANGES[change], 2)])
    assert not our_threads()


@pytest.mark.parametrize(("accumulated", "is_advised"), [(1, True), (4, True), (5, False)])
def test_the_run_says_which_accumulation_hides_the_copies(accumulated, is_advised, monkeypatch, capsys):
    monkeypatch.setattr(CopyCost, "tokens_to_hide_a_copy", 90)
    settings = dict(data=tiny.samples(), collator=None, gradient_accumulation_steps=accumulated, max_steps=2)
    train(lora()(), streamed(0), **settings, **CHECKPOINTING)
    assert capsys.readouterr().err.count("gradient_accumulation_steps=5 would hide it") == is_advised


def test_a_loss_that_switches_dropout_off_around_its_call_gets_its_own_gradients(capsys):
    class WithoutDropout(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            loss = super().compute_loss(model.eval(), inputs, *args, **kwargs)
            model.train()
            return loss

    run, twin = run_both(lora(lora_dropout=0.3), kind=WithoutDropout)
    assert_close(run, twin)
    assert min(run.passes) > 2
    if tiny.V5:  # on transformers 4, a model in evaluation keeps its keys and values, which is noticed first
        assert "the loss changes the layers' settings" in capsys.readouterr().err
