"""Backward stops where it can, goes on where it must, and the first step proves which."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from helpers import lookalikes, tiny
from helpers.models import from_bf16, narrow_share
from hf_freeze import FreezeError, FreezeTopN, freeze
from hf_freeze.models.torch_internals import CHECKPOINT_FUNCTION

MODES = ["off", "reentrant", "non-reentrant"]


def switch_on(subject, mode):
    if mode != "off":
        subject.gradient_checkpointing_enable({"use_reentrant": mode == "reentrant"})
    return subject.train()


def one_step(subject):
    """FLOPs, and how often each block's first matrix ran."""
    calls = {}
    blocks = next(module for module in subject.modules() if isinstance(module, nn.ModuleList))
    for index, block in enumerate(blocks):
        first = next(module for module in block.modules() if isinstance(module, nn.Linear))
        first.register_forward_hook(lambda *_, index=index: calls.update({index: calls.get(index, 0) + 1}))
    ids = torch.stack([sample["input_ids"] for sample in tiny.samples(2)])
    with FlopCounterMode(display=False) as counter:
        subject(input_ids=ids, labels=ids).loss.backward()
    return counter.get_total_flops(), list(calls.values())


@pytest.mark.parametrize("build", [tiny.model, lookalikes.qwen, lookalikes.chatglm])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("freeze_first", [True, False])
def test_the_prefix_runs_once_whoever_added_an_input_hook(build, mode, freeze_first):
    subject = build()
    if freeze_first:
        freeze(subject, 2)
    switch_on(subject, mode).enable_input_require_grads()
    subject.get_input_embeddings().register_forward_hook(lambda _m, _i, output: output.requires_grad_(True))
    if not freeze_first:
        freeze(subject, 2)
    flops, calls = one_step(subject)
    assert calls == ([1, 1, 1, 1] if mode == "off" else [1, 1, 2, 2])
    assert all(weight.grad is not None for weight in subject.parameters() if weight.requires_grad)
    if mode == "off":
        plain = build().train()
        for weight, ours in zip(plain.parameters(), subject.parameters(), strict=True):
            weight.requires_grad_(ours.requires_grad)
        assert flops == one_step(plain)[0]


@pytest.mark.parametrize("mode", MODES[1:])
def test_layers_above_a_trainable_weight_stay_checkpointed(mode):
    subject = switch_on(tiny.model(), mode)
    freeze(subject, 2, keep=["embed_tokens"])
    assert one_step(subject)[1] == [2, 2, 2, 2]


def prompt_tuned():
    from peft import PromptTuningConfig, get_peft_model

    subject = get_peft_model(tiny.model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    subject.base_model.model.layers[3].requires_grad_(True)
    return subject


def with_shared_block():
    subject = tiny.model()
    subject.model.layers[3].mlp = subject.model.layers[0].mlp
    return subject


def with_hooked_soft_prompt():
    subject = tiny.model()
    subject.offset = nn.Parameter(torch.zeros(32))
    subject.model.embed_tokens.register_forward_hook(lambda _m, _i, output: output + subject.offset)
    return subject


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("build", "keep", "prefixes"),
    [
        (tiny.model, ["embed_tokens"], ["layers.0", "layers.1"]),
        (tiny.model, ["layers.0"], ["embed_tokens", "layers.1"]),
        (lookalikes.qwen, ["wte"], ["h.0", "h.1"]),
        (prompt_tuned, [], []),
        (with_hooked_soft_prompt, [], tiny.llama_prefix()),
        (
            with_shared_block,
            [],
            ["embed_tokens", "layers.1", "0.self_attn", "0.input_layernorm", "0.post_attention_layernorm"],
        ),
    ],
)
def test_a_needed_gradient_is_never_cut(build, keep, prefixes, mode, capsys):
    reference = tiny.train(tiny.by_hand(build(), *prefixes))
    run = tiny.train(build(), FreezeTopN(2, keep=keep), **tiny.checkpointing(mode))
    tiny.assert_same_run(run, reference, tolerance=1e-6)
    report = capsys.readouterr().err
    assert "backward crosses layers 0-1" in report and "keep their activations" in report


def test_a_reentrant_checkpoint_out_of_reach_stops_the_run():
    class Hidden(lookalikes.QwenBody):
        def forward(self, input_ids):
            hidden = self.wte(input_ids)
            for block in self.h:
                hidden = torch.utils.checkpoint.checkpoint(block, hidden, use_reentrant=True)[0]
            return self.ln_f(hidden)

    subject = lookalikes.qwen()
    subject.transformer = Hidden()
    before = tiny.weights(subject)
    with pytest.raises(FreezeError, match=r"No gradient reached trainable layers 2-3.*reentrant"):
        tiny.train(subject, FreezeTopN(2))
    tiny.assert_same_weights(subject, before)


def test_a_cut_between_trainable_layers_stops_the_run():
    subject = tiny.model()
    subject.model.layers[3].register_forward_pre_hook(lambda _m, args: (args[0].detach(), *args[1:]))
    with pytest.raises(FreezeError, match="No gradient reached trainable layers 1-2"):
        tiny.train(subject, FreezeTopN(1))


def test_a_later_thaw_that_the_optimizer_does_not_know_of_is_a_warning():
    thaw = tiny.on("step_end", lambda model, **_: model.model.layers[0].requires_grad_(True), step=1)
    with tiny.warned() as warnings:
        tiny.train(tiny.model(), FreezeTopN(2), thaw)
    assert len(warnings) == 1 and "not in the optimizer" in warnings[0]


def test_adapters_stay_frozen_when_peft_switches_them_off_and_on():
    def switch(model, **_):
        with model.disable_adapter():
            pass

    settings = dict(max_grad_norm=0.01, max_steps=4, save_strategy="steps", save_steps=2)
    reference = tiny.train(tiny.by_hand(tiny.with_lora(tiny.model()), *tiny.llama_prefix()), folder="plain", **settings)
    for resume in (None, "out/checkpoint-2"):
        run = tiny.train(
            tiny.with_lora(tiny.model()), FreezeTopN(2), tiny.on("step_end", switch), resume=resume, **settings
        )
        tiny.assert_same_weights(run.model, reference.model)


@pytest.mark.parametrize("tied", [False, True])
def test_pefts_trainable_tokens_learn(tied):
    def build():
        return tiny.with_lora(tiny.model(tie_word_embeddings=tied), trainable_token_indices=list(range(3, 40)))

    reference = tiny.train(tiny.by_hand(build(), "layers.0", "layers.1"))
    tiny.assert_same_run(tiny.train(build(), FreezeTopN(2), **tiny.checkpointing("default")), reference)


def test_thawing_behind_our_back_stops_the_run():
    thaw = tiny.on("train_begin", lambda model, **_: model.model.layers[0].requires_grad_(True))
    with pytest.raises(FreezeError, match=r"Gradients reached 9 frozen tensors \(model.layers.0"):
        tiny.train(tiny.model(), FreezeTopN(2), thaw)


def hooks_in(subject):
    gates = [type(vars(module).get("_gradient_checkpointing_func")).__module__ for module in subject.modules()]
    hooks = [hook for m in subject.modules() for hook in [*m._forward_hooks.values(), *m._forward_pre_hooks.values()]]
    ours = [name for name in gates + [getattr(hook, "__module__", "") for hook in hooks] if "hf_freeze" in name]
    return ours + [name for name, weight in subject.named_parameters() if weight._backward_hooks]


def test_nothing_of_ours_is_left_in_the_model_after_training():
    shares = []
    watch = tiny.on("step_end", lambda model, **_: shares.append(narrow_share(model)))
    run = tiny.train(from_bf16(), FreezeTopN(2, cache_dir="cache"), watch, bf16=True, **tiny.checkpointing("default"))
    assert min(shares) > 0.9 and not hooks_in(run.model) and "save_pretrained" not in vars(run.model)
    plain = tiny.train(tiny.model(), FreezeTopN(2)).model
    assert b"hf_freeze" not in pickle.dumps(plain)
    assert plain.generate(torch.tensor([[5, 6]], device=tiny.DEVICE), max_new_tokens=3, min_new_tokens=3).shape == (
        1,
        5,
    )


def test_freeze_leaves_a_model_that_copies_and_its_hooks_come_out():
    subject = tiny.model()
    frozen = freeze(subject, 2)
    for twin in (copy.deepcopy(subject), pickle.loads(pickle.dumps(subject))):
        assert one_step(switch_on(twin, "reentrant"))[1] == [1, 1, 2, 2]
    assert hooks_in(subject)
    frozen.remove_hooks()
    assert not hooks_in(subject)


def test_a_framework_that_forces_reentrant_checkpoints_loses_no_gradient():
    from torch.utils.checkpoint import checkpoint

    @functools.wraps(checkpoint)
    def as_in_ms_swift(*args, use_reentrant=None, **kwargs):
        return checkpoint(*args, use_reentrant=True, **kwargs)

    subject = switch_on(tiny.model(), "non-reentrant")
    for layer in subject.model.layers:
        setattr(layer, CHECKPOINT_FUNCTION, functools.partial(as_in_ms_swift, use_reentrant=False))
    freeze(subject, 2)
    assert one_step(subject)[1] == [1, 1, 2, 2]
    assert all(weight.grad is not None for weight in subject.parameters() if weight.requires_grad)
