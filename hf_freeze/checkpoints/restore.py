"""Loading the weights that Trainer's own resume leaves out."""

import copy
from collections.abc import Callable, Collection
from pathlib import Path

import torch
from safetensors import safe_open
from torch import nn

from ..engines.tensors import is_zero3, whole
from ..models.meta import apart_from_the_run
from ..models.tree import parameters_by_name, unwrapped
from .blueprint import Blueprint, Group
from .layout import survey
from .safetensors_file import read_safetensors


def restore_weights(model: nn.Module, blueprint: Blueprint, folder: Path, wanted: Callable[[Group], bool]) -> int:
    """Copy the wanted groups from the folder into the model, and count them. Under ZeRO-3 all ranks call it."""
    files = (path for path in survey(folder).weights if path.suffix == ".safetensors")
    homes = {tensor.name: path for path in files for tensor in read_safetensors(path).tensors}
    groups = [group for group in blueprint.groups(homes) if wanted(group)]
    weights = parameters_by_name(model, aliases=True)
    with torch.no_grad():
        for group in (group for group in groups if not group.reshaped):
            weight = weights[group.names[0]]
            with whole(weight, writable=True), safe_open(homes[group.keys[0]], "pt") as file:
                weight.copy_(file.get_tensor(group.keys[0]))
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
        weights[name].copy_(loaded.get_parameter(name))
