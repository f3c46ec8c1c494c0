"""Weights that train, or seem to, and whose training no save will hold."""

from collections.abc import Iterator

from torch import nn

from ..findings import Finding
from ..models.adapters import has_adapters, is_saved_with_adapter, saved_with_embeddings
from ..models.tree import ancestor_paths, parameters_by_name
from ..text import some


def lost_in_saves(model: nn.Module, saves_its_own_way: bool) -> Iterator[Finding]:
    """Yield an error for trainable weights that an adapter's save leaves out, or that a device_map has offloaded."""
    trainable = {name: weight for name, weight in parameters_by_name(model).items() if weight.requires_grad}
    if has_adapters(model) and not saves_its_own_way:
        yield from _left_out_of_adapter(model, trainable)
    if getattr(model, "hf_device_map", None):
        yield from _offloaded(trainable)


def _left_out_of_adapter(model: nn.Module, trainable: dict[str, nn.Parameter]) -> Iterator[Finding]:
    lost = [name for name in trainable if not is_saved_with_adapter(model, name)]
    if lost:
        embeddings = saved_with_embeddings(model)
        lost = [name for name in lost if trainable[name] not in embeddings]
    if not lost:
        return
    modules = []
    for name in lost:
        owner = ancestor_paths(name)[-1]
        short_name = owner.rpartition(".")[2]
        if short_name not in modules:
            modules.append(short_name)
    message = f"{len(lost)} tensors ({some(lost)}) train, and an adapter is saved without them."
    yield Finding("lost-in-save", "error", message, f"Name them in PEFT's config: modules_to_save={modules[:9]}.")


def _offloaded(trainable: dict[str, nn.Parameter]) -> Iterator[Finding]:
    # accelerate leaves a meta tensor in the place of a weight that it offloads.
    names = [name for name, weight in trainable.items() if weight.is_meta]
    if names:
        message = f"The device_map has offloaded {len(names)} trainable tensors ({some(names)}), which never change."
        yield Finding("lost-in-save", "error", message, "Freeze them, or load the model with no offload.")
