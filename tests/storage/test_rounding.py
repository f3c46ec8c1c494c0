"""Small updates to bf16 weights add up: the rounding, the optimizer stepped in parts, and both under Trainer."""

import math
from functools import partial

import pytest
import torch
from transformers import Adafactor, AutoModelForCausalLM, Trainer

from helpers import card, tiny
from helpers.alarms import alarms
from helpers.streaming import streamed
from hf_freeze import FreezeError, FreezeTopN, FreezeTrainingArguments, lint_config, plan_memory
from hf_freeze.config.stepping import Stepping, stepping_by_class, stepping_by_name
from hf_freeze.updates import pieces
from hf_freeze.updates.stepping_in_parts import SteppingInParts
from hf_freeze.updates.stochastic_rounding import NOISE_PERIOD, StochasticRounding

SLOW = dict(learning_rate=1e-5, max_steps=24, weight_decay=0.0)  # most of these updates round away


def rounded(values, key="key"):
    target = torch.empty_like(values, dtype=torch.bfloat16)
    StochasticRounding().round_into(target, values.clone(), key)
    return target


@pytest.mark.parametrize("seed", range(8))
def test_a_value_goes_to_one_of_its_neighbours_and_is_kept_on_average(seed):
    chance = torch.Generator().manual_seed(seed)
    value = torch.randn((), generator=chance) * 10.0 ** torch.randint(-30, 30, (), generator=chance)
    results = rounded(value.repeat(NOISE_PERIOD).to(tiny.DEVICE), str(seed)).cpu().double()
    assert len(results.unique()) == 2 and (results - value).abs().max() < value.abs() / 2**7
    assert results.mean().item() == pytest.approx(value.item(), rel=1e-9, abs=0)


def test_what_bf16_holds_is_unchanged_and_a_nan_stays_one():
    exact = torch.tensor([0.0, -0.0, 1.0, -2.5, math.inf, -math.inf]).repeat(1000)
    assert torch.equal(rounded(exact.to(tiny.DEVICE)).cpu().view(torch.int16), exact.bfloat16().view(torch.int16))
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32).repeat(1000).view(torch.float32)
    assert rounded(nans.to(tiny.DEVICE)).isnan().all()


def test_the_rounding_is_the_same_on_the_host_and_on_the_device():
    values = torch.randn(NOISE_PERIOD + 77)
    assert torch.equal(rounded(values.to(tiny.DEVICE)).cpu(), rounded(values))
    assert not torch.equal(rounded(values, "another key"), rounded(values))


def eight_bit_adam(weights, lr):
    if card.is_installed():
        pytest.skip("bitsandbytes has no kernels for the simulated card")
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(weights, lr)


def muon(weights, lr):
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    return torch.optim.Muon(weights, 30 * lr)


OPTIMIZERS = {
    "fused AdamW": partial(torch.optim.AdamW, fused=True),
    "foreach AdamW": partial(torch.optim.AdamW, foreach=True, amsgrad=True),
    "SGD": partial(torch.optim.SGD, momentum=0.5),
    "Adagrad": torch.optim.Adagrad,
    "Adadelta": lambda weights, lr: torch.optim.Adadelta(weights, 300 * lr),
    "Adamax": torch.optim.Adamax,
    "RAdam": torch.optim.RAdam,
    "RMSprop": torch.optim.RMSprop,
    "Adafactor": partial(Adafactor, relative_step=False, scale_parameter=False),
    "torch's Adafactor": lambda weights, lr: torch.optim.Adafactor(weights, 50 * lr),
    "Muon": muon,
    "8-bit AdamW": eight_bit_adam,
}


def stepped(make, dtype, steps=10):
    """Step three matrices, one of them transposed, on seeded gradients. Returns their movement, and the optimizer."""
    chance = torch.Generator().manual_seed(0)
    starts = [(0.02 * torch.randn(shape, generator=chance)).bfloat16() for shape in ((600, 300), (70, 70), (300, 300))]
    starts[-1] = starts[-1].T
    weights = [torch.nn.Parameter(start.to(tiny.DEVICE, dtype, copy=True)) for start in starts]
    optimizer = make(weights, lr=1e-5)
    with SteppingInParts(optimizer, map(str, range(steps)).__next__):
        for _ in range(steps):
            for weight in weights:
                gradient = (1 + torch.randn(weight.shape, generator=chance)).bfloat16()
                weight.grad = torch.empty_like(weight).copy_(gradient)
            optimizer.step()
    moves = [weight.detach().cpu().float() - start.float() for weight, start in zip(weights, starts, strict=True)]
    return torch.cat([move.flatten() for move in moves]), optimizer


def share_kept(moved, in_fp32):
    return (moved @ in_fp32 / (in_fp32 @ in_fp32)).item()


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_each_optimizer_moves_as_far_as_in_fp32(make, monkeypatch):
    monkeypatch.setattr(pieces, "PART_ELEMENTS", NOISE_PERIOD)
    assert share_kept(stepped(make, torch.bfloat16)[0], stepped(make, torch.float32)[0]) == pytest.approx(1, abs=0.03)


def test_the_size_of_the_parts_changes_nothing(monkeypatch):
    whole, whole_optimizer = stepped(torch.optim.AdamW, torch.bfloat16, steps=3)
    monkeypatch.setattr(pieces, "PART_ELEMENTS", NOISE_PERIOD)
    sliced, optimizer = stepped(torch.optim.AdamW, torch.bfloat16, steps=3)
    assert torch.equal(sliced, whole)
    torch.testing.assert_close(optimizer.state_dict()["state"], whole_optimizer.state_dict()["state"], rtol=0, atol=0)
    for weight, state in optimizer.state.items():
        assert state["step"] == 3 and (state["exp_avg"].dtype, state["exp_avg"].shape) == (torch.bfloat16, weight.shape)


def test_adams_variance_decays():
    weight = torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
    optimizer = torch.optim.AdamW([weight])
    with SteppingInParts(optimizer, map(str, range(201)).__next__):
        for step in range(201):
            weight.grad = torch.full_like(weight, 0.0 if step else 1.0)
            optimizer.step()
    assert optimizer.state[weight]["exp_avg_sq"].float().mean().item() == pytest.approx(1e-3 * 0.999**200, rel=0.01)


def test_hooks_see_one_step_of_the_real_weights_with_their_gradients():
    weights = [torch.nn.Parameter(torch.ones(4, dtype=dtype)) for dtype in (torch.bfloat16, torch.float32)]
    optimizer, seen = torch.optim.SGD(weights, lr=0.25), []

    def look(optimizer, *_):
        seen.append([(weight[0].item(), weight.grad[0].item()) for weight in optimizer.param_groups[0]["params"]])

    optimizer.register_step_pre_hook(look)
    optimizer.register_step_post_hook(look)
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    with SteppingInParts(optimizer, str):
        optimizer.step()
    assert seen == [[(1, 1), (1, 1)], [(0.75, 1), (0.75, 1)]]


@pytest.mark.parametrize("name", ["adamw_torch", "adamw_torch_fused", "sgd", "adagrad", "rmsprop", "adafactor"])
def test_a_name_is_classified_as_the_class_that_trainer_makes_of_it(name):
    kind, keywords = Trainer.get_optimizer_cls_and_kwargs(tiny.arguments(optim=name))
    assert stepping_by_name(name, "") is stepping_by_class(kind, keywords) is not Stepping.EVERYTHING


def in_bf16(**changes):
    return tiny.model(**changes).bfloat16()


def flat(subject):
    return torch.cat([weight.float().flatten() for weight in tiny.weights(subject).values()])


def movement(subject, *callbacks, **changes):
    start = flat(subject)
    return flat(tiny.train(subject, *callbacks, **{**SLOW, **changes}).model) - start


@pytest.mark.smoke
@pytest.mark.parametrize("changes", [{}, dict(bf16=True, gradient_accumulation_steps=2), dict(optim="adafactor")])
def test_by_default_a_bf16_run_moves_as_far_as_an_fp32_one_and_is_not_warned(changes):
    wanted = movement(in_bf16().float(), FreezeTopN(2), **changes)
    with tiny.warned() as warnings:
        assert share_kept(movement(in_bf16(), FreezeTopN(2), **changes), wanted) == pytest.approx(1, abs=0.06)
    assert not warnings
    assert share_kept(movement(in_bf16(), FreezeTopN(2, rounding="nearest", lint=False), **changes), wanted) < 0.5


def test_nearest_and_freezing_nothing_give_a_stock_trainers_bits():
    by_hand = tiny.train(tiny.by_hand(in_bf16(), *tiny.llama_prefix()))
    tiny.assert_same_run(tiny.train(in_bf16(), FreezeTopN(2, rounding="nearest")), by_hand)
    tiny.assert_same_run(tiny.train(in_bf16(), FreezeTopN(0)), tiny.train(in_bf16()))


@pytest.mark.parametrize(
    "way",
    [
        lambda: movement(in_bf16(), FreezeTopN(0, rounding="stochastic")),
        lambda: movement(in_bf16(), FreezeTopN("auto", gpu_memory="80GB")),
    ],
)
def test_it_can_be_had_with_nothing_frozen(way):
    assert share_kept(way(), movement(in_bf16().float())) == pytest.approx(1, abs=0.06)


def test_the_flag_alone_asks_for_it():
    arguments = tiny.arguments(kind=FreezeTrainingArguments, freeze_rounding="stochastic", **SLOW)
    run = Trainer(tiny.without_kv_cache(in_bf16(), {}), arguments, train_dataset=tiny.samples())
    run.train()
    tiny.assert_same_run(run, tiny.train(in_bf16(), FreezeTopN(0, rounding="stochastic"), **SLOW))


def test_a_hook_that_is_added_in_mid_run_sees_the_gradients():
    seen = []

    def add_hook(model, optimizer, **_):
        optimizer.optimizer.register_step_pre_hook(lambda *_: seen.append(model.lm_head.weight.grad is not None))

    tiny.train(in_bf16(), FreezeTopN(2), tiny.on("step_end", add_hook, 1))
    assert seen == [True, True]


def test_it_takes_none_of_the_runs_random_numbers():
    def random_states(rounding):
        states = []
        note = tiny.on("step_end", lambda **_: states.append(torch.rand(1, device=tiny.DEVICE).item()))
        tiny.train(in_bf16(attention_dropout=0.1), FreezeTopN(2, rounding=rounding), note)
        return states

    assert random_states(None) == random_states("nearest")


@pytest.mark.parametrize("optim", ["adamw_torch_fused", "adafactor"])
def test_a_resume_is_exact(optim):
    settings = dict(max_steps=4, save_strategy="steps", save_steps=2, optim=optim, learning_rate=1e-4)
    unbroken = tiny.train(in_bf16(), FreezeTopN(2), **settings)
    resumed = tiny.train(in_bf16(), FreezeTopN(2), resume="out/checkpoint-2", **settings)
    tiny.assert_same_weights(resumed.model, unbroken.model)


def test_a_streamed_run_has_a_resident_ones_bits():
    in_bf16().save_pretrained("base")
    load = partial(AutoModelForCausalLM.from_pretrained, "base", dtype="auto")
    tiny.assert_same_run(tiny.train(load(), streamed(2), **SLOW), tiny.train(load(), FreezeTopN(2), **SLOW))


class NormalizedSgd(torch.optim.SGD):
    """It looks across weights."""

    def step(self, closure=None):
        gradients = [w.grad for group in self.param_groups for w in group["params"] if w.grad is not None]
        norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
        for gradient in gradients:
            gradient /= norm
        return super().step(closure)


@pytest.mark.parametrize("is_built", [False, True])
def test_an_optimizer_that_cannot_be_stepped_in_parts_gets_masters(is_built, capsys):
    def run(**options):
        subject = in_bf16()
        given = {"optimizer_cls_and_kwargs": (NormalizedSgd, {"lr": 1e-3})}
        if is_built:
            given = {"optimizers": (NormalizedSgd(subject.to(tiny.DEVICE).parameters(), lr=1e-3), None)}
        return tiny.train(subject, FreezeTopN(2, **options), kind=partial(Trainer, **given))

    by_default = run()
    assert "so it gets fp32 masters" in capsys.readouterr().err
    tiny.assert_same_run(by_default, run(trainable_dtype="float32"))


@pytest.mark.parametrize("fix", [dict(trainable_dtype="float32"), dict(rounding="nearest")])
def test_one_that_shows_only_when_it_is_built_stops_the_run_with_a_fix_that_works(fix):
    class Own(Trainer):
        def create_optimizer(self, *_, **__):
            self.optimizer = NormalizedSgd([w for w in self.model.parameters() if w.requires_grad], lr=1e-3)
            return self.optimizer

    run = tiny.trainer(in_bf16(), FreezeTopN(2), kind=Own)
    with pytest.raises(FreezeError, match='NormalizedSgd cannot be stepped.*trainable_dtype.*rounding="nearest"'):
        run.train()
    assert run.state.global_step == 0
    assert tiny.train(in_bf16(), FreezeTopN(2, **fix), kind=Own).state.global_step == 3


def test_an_optimizer_that_compensates_is_left_alone():
    class Compensating(NormalizedSgd):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.bf16_stochastic_round = True

    def run(subject, *callbacks):
        optimizer = Compensating([w for w in subject.to(tiny.DEVICE).parameters() if w.requires_grad], lr=1e-5)
        return tiny.train(subject, *callbacks, kind=partial(Trainer, optimizers=(optimizer, None)))

    with tiny.warned() as warnings:
        tiny.assert_same_run(run(in_bf16(), FreezeTopN(2)), run(tiny.by_hand(in_bf16(), *tiny.llama_prefix())))
    assert not warnings


@pytest.mark.parametrize(
    ("flags", "is_warned"),
    [
        ("", True),
        ("--freeze_top_layers 0", True),
        ("--freeze_top_layers 2", False),
        ("--freeze_top_layers 2 --freeze_rounding nearest", True),
        ("--freeze_rounding stochastic", False),
        ("--optim stable_adamw", False),
        ("--optim adamw_anyprecision", True),
        ("--optim adamw_anyprecision --optim_args use_kahan_summation=True", False),
        ("--optim adamw_torch_8bit --optim_args bf16_stochastic_round=False", True),
        ("--optim adamw_torch_8bit --optim_args block_size=64,bf16_stochastic_round=True", False),
    ],
)
def test_the_lint_warns_only_where_updates_would_round_away(flags, is_warned):
    words = ["--learning_rate", "1e-5", *flags.split()]
    assert ("bf16-rounding" in tiny.codes(lint_config(args=words, model=in_bf16()))) == is_warned
    tiny.Path("job.yaml").write_text("model_name_or_path: base\ndataset_name: data\ndtype: bfloat16\n")
    assert ("bf16-rounding" in tiny.codes(lint_config("job.yaml", args=words, world_size=1))) == is_warned


def test_a_run_that_freezes_nothing_is_warned():
    assert alarms(lambda: tiny.train(in_bf16(), FreezeTopN(0), learning_rate=1e-5)) == {"bf16-rounding"}


@pytest.mark.card
def test_the_card_holds_one_part_more_and_the_planner_counts_it(monkeypatch):
    sizes = dict(hidden_size=256, intermediate_size=2048, num_hidden_layers=4)
    tiny.config(**sizes).save_pretrained("config")

    def peaks(rounding):
        subject = in_bf16(**sizes)
        with card.measured() as usage:
            tiny.train(subject, FreezeTopN(1, rounding=rounding, lint=False, verify=False))
        shape = dict(seq_len=10, gpu_memory="24GB", per_device_train_batch_size=2, dtype="bfloat16")
        return usage.peak, plan_memory("config", n=1, rounding=rounding, **shape).peak_tensor_bytes

    measured, planned = peaks(None)
    assert planned == pytest.approx(measured, rel=0.05)
    monkeypatch.setattr(pieces, "PART_ELEMENTS", NOISE_PERIOD)
    assert peaks(None)[0] < 1.05 * peaks("nearest")[0] < measured
