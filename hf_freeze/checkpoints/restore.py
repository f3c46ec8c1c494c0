"""Loading the weights that Trainer's own resume leaves out."""

import copy
from collections.abc import Collection
from functools import reduce
from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn

from ..engines.tensors import gathered, is_zero3
from ..models.meta import apart_from_the_run
from ..models.tree import parameters_by_name, unwrapped
from .expected_weights import ExpectedWeights
from .layout import safetensors_in


def has_keys_under_other_names(model: nn.Module, folder: Path) -> bool:
    """Whether the folder holds a tensor that loading by name would pass over."""
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    names |= {name for name, _ in model.named_buffers(remove_duplicate=False)}
    return any(tensor.name not in names for tensor in safetensors_in(folder))


def restore_weights(model: nn.Module, expected: ExpectedWeights, folder: Path, names: Collection[str] = ()) -> int:
    """Copy in the named weights, or else those that are saved under other names. Under ZeRO-3 all ranks call it."""
    homes = {tensor.name: tensor.path for tensor in safetensors_in(folder)}
    weights, live_names = parameters_by_name(model, aliases=True), dict(model.named_parameters(remove_duplicate=False))
    groups = [g for g in expected.groups(homes) if (g.names[0] in names if names else set(g.keys) - live_names.keys())]
    with torch.no_grad():
        for group in (group for group in groups if not group.reshaped):
            weight = weights[group.names[0]]
            with gathered(weight, writable=True), safe_open(homes[group.keys[0]], "pt") as file:
                _load(model, group.names[0], file.get_tensor(group.keys[0]))
        reshaped = [name for group in groups if group.reshaped for name in group.names if not is_zero3(weights[name])]
        if reshaped:
            _restore_through_loader(model, folder, reshaped)
    return len(groups)


def _restore_through_loader(model: nn.Module, folder: Path, names: Collection[str]) -> None:
    """Only transformers knows how the keys on disk fuse into one weight, and it tells only through a whole load."""
    inner, weights = unwrapped(model), parameters_by_name(model, aliases=True)
    dtype = max((weights[name].dtype for name in names), key=lambda dtype: dtype.itemsize)
    with apart_from_the_run():
        loaded = type(inner).from_pretrained(folder, config=copy.deepcopy(inner.config), dtype=dtype)
    for name in names:
        _load(model, name, loaded.get_parameter(name))


def _load(model: nn.Module, name: str, value: torch.Tensor) -> None:
    """Not by a plain copy, which would round the value if the weight is held in 16 bits."""
    path, _, attribute = name.rpartition(".")
    owner = reduce(getattr, filter(None, path.split(".")), unwrapped(model))
    owner.load_state_dict({attribute: value}, strict=False)
