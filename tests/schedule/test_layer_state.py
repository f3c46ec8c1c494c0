"""The description of the frozen layers is made once, and is never stale."""

import random

import pytest
import torch

from helpers import tiny
from hf_freeze.config.options import FreezeOptions
from hf_freeze.freezing.selection import select
from hf_freeze.schedule.layer_chain import LayerChain
from hf_freeze.schedule.layer_state import LayerState, LayerStates


def changes(subject, chance):
    """Things that a callback may do to a frozen layer."""
    layer = subject.base_model.model.model.layers[chance.randrange(2)]
    lora, norm = layer.self_attn.q_proj, layer.input_layernorm
    return [
        lambda: None,
        lambda: subject.train(chance.random() < 0.5),
        lambda: setattr(norm, "variance_epsilon", chance.random()),
        lambda: setattr(norm, "nested", {"scales": [1.0]}),
        lambda: vars(norm).get("nested", {"scales": []})["scales"].append(2.0),
        lambda: lora.scaling.update(default=chance.random()),
        lambda: lora.enable_adapters(chance.random() < 0.5),
        lambda: norm.register_forward_hook(lambda *_: None),
        lambda: norm._forward_hooks.clear(),
        lambda: setattr(layer.mlp, "act_fn", chance.choice([torch.nn.GELU, torch.nn.ReLU])()),
        lambda: setattr(norm, "weight", torch.nn.Parameter(torch.rand(32))),
        lambda: setattr(norm, "forward", lambda hidden: hidden),
        lambda: setattr(norm, "__class__", type(f"Norm{chance.randrange(99)}", (type(norm),), {})),
        lambda: setattr(type(layer.mlp), "forward", chance.choice([torch.nn.Identity, torch.nn.Tanh]).forward),
    ]


@pytest.mark.parametrize("seed", range(5))
def test_the_remembered_state_is_always_what_a_fresh_look_gives(seed, monkeypatch):
    subject, chance = tiny.with_lora(tiny.model()), random.Random(seed)
    mlp = type(subject.base_model.model.model.layers[0].mlp)
    monkeypatch.setattr(mlp, "forward", mlp.forward)
    prefix = LayerChain(subject, select(subject, FreezeOptions(2)).stack, 2)
    states = LayerStates(prefix)
    for _ in range(60):
        chance.choice(changes(subject, chance))()
        remembered, fresh = states.current(), LayerState(prefix)
        assert (remembered.description, remembered.adapters) == (fresh.description, fresh.adapters)
        assert list(map(id, remembered.tensors)) == list(map(id, fresh.tensors))
        assert states.current() is remembered
