"""Weights that train, or seem to, and that a save would leave out."""

from torch import nn

from ..findings import Finding
from ..models.adapters import has_adapters, has_bare_adapter, is_saved_with_adapter, save_with_adapter
from ..models.tree import parameters_by_name, parent_path, unwrapped
from ..text import some

_CODE = "lost-in-save"


def keep_beside_adapter(model: nn.Module, engine_saves_adapter_alone: bool) -> list[Finding]:
    """Make an adapter's saves hold the base's weights that train beside it. Return a note, or else an error."""
    model = unwrapped(model)
    names = [name for name in _trainable(model) if has_adapters(model) and not is_saved_with_adapter(model, name)]
    if not names:
        return []
    train = f"{len(names)} tensors ({some(names)}) train beside the adapter"
    if not (engine_saves_adapter_alone or has_bare_adapter(model)):
        save_with_adapter(model, names)
        return [Finding(_CODE, "note", f"{train}, so its file holds them too. To serve it, use `hf-freeze export`")]
    modules = list(dict.fromkeys(parent_path(name).rpartition(".")[2] for name in names))
    fix = f"Name them in PEFT's config: modules_to_save={modules[:9]}."
    return [Finding(_CODE, "error", f"{train}, which is saved without them.", fix)]


def offloaded_trainable(model: nn.Module) -> list[Finding]:
    """Return an error if a device_map has offloaded weights that are to train."""
    # accelerate leaves a meta tensor in the place of a weight that it offloads.
    names = [name for name, weight in _trainable(model).items() if weight.is_meta]
    if not (names and getattr(model, "hf_device_map", None)):
        return []
    message = f"The device_map has offloaded {len(names)} trainable tensors ({some(names)}), which never change."
    return [Finding(_CODE, "error", message, "Freeze them, or load the model with no offload.")]


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in parameters_by_name(model).items() if weight.requires_grad}
