"""A streamed layer's weights are on the device wherever they are read. Only a card can tell: run these with --card."""

import time
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from helpers import card, tiny
from helpers.batches import ragged
from helpers.streaming import RUN, assert_identical, loader, passes, streamed, train
from hf_freeze import FreezeTopN

MODES = ["reentrant", "non-reentrant"]


def assert_streams_as_resident(build, *callbacks, n=2, mode="non-reentrant", **options):
    settings = dict(max_steps=3, **tiny.checkpointing(mode))
    run = train(build(), streamed(n, **options), *callbacks, **settings)
    assert_identical(run, train(build(), FreezeTopN(n, **options), *callbacks, **settings))
    return run


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("kind", ["llama", "mixtral", "gemma2", "jamba"])
def test_a_crossed_layer_is_copied_once_forward_and_once_backward(kind, mode):
    load = loader(kind)
    run = assert_streams_as_resident(lambda: tiny.with_lora(load(), ["gate_proj", "q_proj"]), n=0, mode=mode)
    assert passes(run.model) == 2 * 3


@pytest.mark.skipif(not tiny.V5, reason="transformers 4 has no fused experts")
@pytest.mark.parametrize("mode", MODES)
def test_lora_on_fused_experts(mode):
    load, fused = loader("mixtral"), ["experts.gate_up_proj", "experts.down_proj"]
    assert_streams_as_resident(lambda: tiny.with_lora(load(), [], target_parameters=fused), mode=mode)


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"targets": ["embed_tokens", "q_proj"]},
        {"targets": ["embed_tokens", "q_proj"], "use_dora": True},
        {"trainable_token_indices": [5, 6]},
        {"modules_to_save": ["embed_tokens", "input_layernorm"]},
    ],
    ids=str,
)
def test_adapters_that_read_or_copy_their_base_weight(settings):
    load = loader()
    assert_streams_as_resident(lambda: tiny.with_lora(load(), **settings), n=0)


def wrapped(layer):
    """It reads a weight before the layer's own code does."""
    inner = layer.forward
    layer.forward = lambda hidden, **named: inner(hidden * layer.input_layernorm.weight * 2, **named)


def checkpointed_again(layer):
    inner = layer.forward
    layer.forward = lambda hidden, **named: checkpoint(partial(inner, **named), hidden * 2, use_reentrant=False)


def swapped(layer):
    """As the kernels library does, with no regard for what was there."""
    layer.forward = type(layer).forward.__get__(layer)


def hooked(layer):
    layer.register_forward_pre_hook(lambda module, args: (args[0] * module.input_layernorm.weight * 2, *args[1:]))


def with_a_new_owner(layer):
    """As Liger replaces a module, and keeps its weight."""
    norm = nn.RMSNorm(32)
    norm.weight = layer.input_layernorm.weight
    layer.input_layernorm = norm


def parametrized(layer):
    parametrize.register_parametrization(layer.mlp.up_proj, "weight", nn.Tanh())


def with_a_new_weight(layer):
    layer.mlp.up_proj.weight = nn.Parameter(layer.mlp.up_proj.weight * 2, requires_grad=False)


@pytest.mark.parametrize("change", [wrapped, checkpointed_again, swapped, hooked])
def test_a_change_between_trainer_and_train_stays_in_force(change):
    def trained(freezing):
        run = tiny.trainer(tiny.with_lora(load()), freezing, **RUN, **tiny.checkpointing("non-reentrant"))
        for layer in run.model.base_model.model.model.layers:
            change(layer)
        run.train()
        return run

    load = loader()
    tiny.assert_same_run(trained(streamed(2)), trained(FreezeTopN(2)))


@pytest.mark.parametrize(
    "change", [wrapped, checkpointed_again, swapped, hooked, with_a_new_owner, parametrized, with_a_new_weight]
)
def test_a_change_in_mid_run_to_layers_before_and_after_the_boundary(change):
    def change_every_layer(model, **_):
        for layer in model.base_model.model.model.layers:
            change(layer)

    load = loader()
    assert_streams_as_resident(lambda: tiny.with_lora(load()), tiny.on("step_end", change_every_layer, 1))


def test_a_model_that_calls_a_layers_forward_and_not_the_layer():
    def build():
        subject = tiny.with_lora(load())
        for layer in subject.base_model.model.model.layers:
            layer.__class__ = type("CalledDirectly", (type(layer),), {"__call__": call_forward})
        return subject

    def call_forward(layer, hidden, **named):
        return checkpoint(partial(layer.forward, **named), hidden, use_reentrant=False)

    load = loader()
    assert_streams_as_resident(build, n=0)


def test_a_loss_on_something_inside_a_layer():
    def gradients(freezing):
        subject, inner = train(tiny.with_lora(load()), freezing, max_steps=1, **checkpointed).model, []
        subject.base_model.model.model.layers[4].mlp.register_forward_hook(lambda *call: inner.append(call[-1]))
        subject(ragged()[0]["input_ids"][None].to(tiny.DEVICE))
        inner[0].square().sum().backward()
        return [weight.grad for weight in subject.parameters() if weight.grad is not None]

    load, checkpointed = loader(), tiny.checkpointing("non-reentrant")
    torch.testing.assert_close(gradients(streamed(2)), gradients(FreezeTopN(2)), rtol=0, atol=0)


@pytest.mark.parametrize("change", ["edit the next layer", "skip the next layer"])
def test_a_copy_that_was_started_early_is_used_only_if_it_is_still_right(change):
    def logits(freezing):
        subject = train(load(), freezing, max_steps=1).model
        layers = subject.model.layers

        def edit(*_):
            time.sleep(0.1)  # the next layer's copy has finished
            layers[2].mlp.down_proj.weight.mul_(50)

        if change == "edit the next layer":
            layers[1].mlp.register_forward_hook(edit)
        else:
            del layers[2]
        with torch.no_grad():
            return subject(ragged()[0]["input_ids"][None].to(tiny.DEVICE), use_cache=False).logits

    load = loader()
    assert torch.equal(logits(streamed()), logits(FreezeTopN(4)))
    card.take_race()  # the edit is one, and that copy is thrown away


class NormedEmbedding(nn.Embedding):
    def __init__(self):
        super().__init__(tiny.VOCAB, 32, _weight=tiny.model().model.embed_tokens.weight.data)
        self.norm = nn.LayerNorm(32)

    def forward(self, ids):
        return self.norm(super().forward(ids))


def test_an_embedding_that_holds_more_than_its_table():
    def build():
        subject = tiny.model()
        subject.set_input_embeddings(NormedEmbedding())
        return subject

    assert assert_streams_as_resident(build).model.get_input_embeddings().weight.is_cpu


def test_an_adapter_that_is_loaded_after_training():
    load, ids = loader(), ragged()[0]["input_ids"][None].to(tiny.DEVICE)
    tiny.with_lora(load()).save_pretrained("adapter")
    ours, theirs = (train(load(), freezing, max_steps=1).model for freezing in (streamed(), FreezeTopN(4)))
    for subject in (ours, theirs):
        subject.load_adapter("adapter")
    assert torch.equal(ours(ids).logits, theirs(ids).logits)


def test_a_backward_that_fails_leaves_the_real_weights_in_the_model():
    def fail(*_):
        raise ZeroDivisionError

    subject = tiny.with_lora(loader()())
    before = list(map(id, subject.parameters()))
    subject.base_model.model.model.layers[4].self_attn.q_proj.lora_A["default"].weight.register_hook(fail)
    with pytest.raises(ZeroDivisionError):
        train(subject, streamed(2), **tiny.checkpointing("default"))
    assert list(map(id, subject.parameters())) == before


def test_a_wrapper_of_the_users_outlives_streaming():
    load, ids = loader(), ragged()[0]["input_ids"][None].to(tiny.DEVICE)
    ours, theirs = (train(load(), freezing, max_steps=1).model for freezing in (streamed(), FreezeTopN(4)))
    for subject in (ours, theirs):
        wrapped(subject.model.layers[1])
        train(subject, FreezeTopN(4), max_steps=1)
    assert torch.equal(ours(ids).logits, theirs(ids).logits)
