"""Weights that train, or seem to, and that a save would leave out."""

from collections import Counter
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import nn

from ...config.dialect import python_or_setting
from ...findings import Finding
from ...models.adapters import (
    adapter_configs,
    has_adapters,
    has_bare_adapter,
    is_saved_with_adapter,
    saving_base_weights,
)
from ...models.patching import around
from ...models.tree import modules_by_path, parameters_by_name, parent_path, unwrapped
from ...text import some

_CODE = "lost-in-save"
_KEPT = "_hf_freeze_saved_with_adapter"  # on the model, since a script may save it long after its Trainer has gone


def keep_beside_adapter(
    model: nn.Module, trained: Collection[nn.Parameter], engine_saves_adapter_alone: bool
) -> list[Finding]:
    """Make an adapter's saves hold those of the `trained` weights that are its base's. Say so, or return an error."""
    model = unwrapped(model)
    if not has_adapters(model):
        return []
    weights, kept = parameters_by_name(model), vars(model).get(_KEPT, set())
    names = [name for name, weight in weights.items() if weight in trained and not is_saved_with_adapter(model, name)]
    if kept.issuperset(names):
        return []
    train = f"{len(names)} tensors ({some(names)}) train beside the adapter"
    modules = list(dict.fromkeys(parent_path(name).rpartition(".")[2] for name in names))
    fix = (
        f"Name them to PEFT: {python_or_setting(f'modules_to_save={modules[:9]}', modules_to_save=tuple(modules[:9]))}."
    )
    if engine_saves_adapter_alone or has_bare_adapter(model):
        return [Finding(_CODE, "error", f"{train}, which is saved without them.", fix)]

    if _KEPT not in vars(model):
        vars(model)[_KEPT] = kept
        around(model, "save_pretrained", partial(_save_with_base_weights, model))
    kept.update(names)
    if {parent_path(name) for name in kept} == set(_whole_modules(model, kept)):
        return [Finding(_CODE, "note", f"{train}, so they are saved as its modules_to_save")]
    message = f"{train}, so its file holds them too. PEFT loads them, but saves them again only if they train again."
    return [Finding(_CODE, "warning", message, "To go on from the save, merge it first, with `hf-freeze export`.")]


def _save_with_base_weights(model: nn.Module, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps a PeftModel's save_pretrained."""
    kept = vars(model)[_KEPT]
    with saving_base_weights(model, kept, as_modules_to_save=_whole_modules(model, kept)):
        return save(*args, **kwargs)


def _whole_modules(model: nn.Module, names: set[str]) -> list[str]:
    """The owners of these weights that modules_to_save could name: with no others, no tie and no adapter."""
    if any(config.is_prompt_learning for config in adapter_configs(model).values()):
        return []
    modules, uses = modules_by_path(model), Counter(parameters_by_name(model, aliases=True).values())
    whole = []
    for path in sorted({parent_path(name) for name in names}):
        own = dict(modules[path].named_parameters(prefix=path))
        is_adapted = hasattr(modules[parent_path(path)], "get_base_layer")
        if names.issuperset(own) and not is_adapted and all(uses[weight] == 1 for weight in own.values()):
            whole.append(path)
    return whole


def offloaded_trainable(model: nn.Module) -> list[Finding]:
    """Return an error if a device_map has offloaded weights that are to train."""
    # accelerate leaves a meta tensor in the place of a weight that it offloads.
    names = [name for name, weight in parameters_by_name(model).items() if weight.requires_grad and weight.is_meta]
    if not (names and getattr(model, "hf_device_map", None)):
        return []
    message = f"The device_map has offloaded {len(names)} trainable tensors ({some(names)}), which never change."
    return [Finding(_CODE, "error", message, "Freeze them, or load the model with no offload.")]
