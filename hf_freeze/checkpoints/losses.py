"""Weights that train, or seem to, and whose training no save will hold."""

from collections.abc import Iterator

from torch import nn

from ..findings import Finding
from ..models.adapters import has_adapters, is_saved_with_adapter
from ..models.tree import lineage, parameters_by_name
from ..text import some


def lost_in_saves(model: nn.Module) -> Iterator[Finding]:
    trainable = {name: weight for name, weight in parameters_by_name(model).items() if weight.requires_grad}
    if has_adapters(model) and (lost := [name for name in trainable if not is_saved_with_adapter(model, name)]):
        modules = list(dict.fromkeys(lineage(name)[-1].rpartition(".")[2] for name in lost))
        message = f"{len(lost)} tensors ({some(lost)}) train, and an adapter is saved without them."
        yield Finding("lost-in-save", "warning", message, f"Name them in PEFT's config: modules_to_save={modules[:9]}.")
    places = getattr(model, "hf_device_map", None) or {}
    if places and (offloaded := [name for name, weight in trainable.items() if weight.is_meta]):
        message = (
            f"The device_map has offloaded {len(offloaded)} trainable tensors ({some(offloaded)}), which never change."
        )
        yield Finding("lost-in-save", "warning", message, "Freeze them, or load the model with no offload.")
