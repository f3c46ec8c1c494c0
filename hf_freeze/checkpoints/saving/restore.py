"""Loading the weights that Trainer's own resume leaves out."""

import copy
from collections.abc import Collection
from pathlib import Path

import torch
from torch import nn

from ...engines.tensors import gathered, is_zero3
from ...models.meta import isolated_from_training
from ...models.tree import parameters_by_name, unwrapped
from ..files.folder_survey import readable_tensors
from ..files.key_map import KeyGroup
from ..files.tensor_reader import read_tensor
from ..verifying.expected_weights import ExpectedWeights


def has_keys_under_other_names(model: nn.Module, folder: Path) -> bool:
    """Return whether the folder holds a tensor that loading by name would skip."""
    names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    names |= {name for name, _ in model.named_buffers(remove_duplicate=False)}
    return not names.issuperset(readable_tensors(folder))


def restore_weights(model: nn.Module, expected: ExpectedWeights, folder: Path, names: Collection[str] = ()) -> int:
    """Load the named weights from a folder or, by default, those that are saved under other names.

    Return how many KeyGroups, nearly always one weight each, it set out to load. Under ZeRO-3 all ranks must call it,
    and weights that the loader fuses or splits are counted but not loaded.
    """
    stored = readable_tensors(folder)
    weights = parameters_by_name(model, aliases=True)
    groups = _groups_to_restore(model, expected.groups(stored), names)
    reshaped = []
    with torch.no_grad():
        for group in groups:
            if group.reshaped:
                reshaped += [name for name in group.names if not is_zero3(weights[name])]
                continue
            name, key = group.names[0], group.keys[0]
            with gathered(weights[name], writable=True):
                _load(model, name, read_tensor(stored[key]))
        if reshaped:
            _restore_through_loader(model, folder, reshaped)
    return len(groups)


def _groups_to_restore(model: nn.Module, groups: list[KeyGroup], names: Collection[str]) -> list[KeyGroup]:
    """Return the groups that fill `names` or, with no names, those with a key that is no parameter's name."""
    if names:
        return [group for group in groups if group.names[0] in names]
    live_names = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    return [group for group in groups if not live_names.issuperset(group.keys)]


def _restore_through_loader(model: nn.Module, folder: Path, names: Collection[str]) -> None:
    """Load a second copy of the model with from_pretrained, and take the named weights from it."""
    inner = unwrapped(model)
    weights = parameters_by_name(model, aliases=True)
    dtypes = [weights[name].dtype for name in names]
    widest = max(dtypes, key=lambda dtype: dtype.itemsize)
    # Only transformers knows how the keys on disk fuse into one weight, and it tells only through a whole load.
    with isolated_from_training():
        loaded = type(inner).from_pretrained(folder, config=copy.deepcopy(inner.config), dtype=widest)
    for name in names:
        _load(model, name, loaded.get_parameter(name))


def _load(model: nn.Module, name: str, value: torch.Tensor) -> None:
    """Set one weight through the load_state_dict of the module that owns it."""
    *module_names, attribute = name.split(".")
    owner = unwrapped(model)
    for module_name in module_names:
        owner = getattr(owner, module_name)
    # A plain copy would round the value if the weight is stored in 16 bits.
    owner.load_state_dict({attribute: value}, strict=False)
