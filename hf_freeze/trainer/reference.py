"""A preference trainer's reference model, which need not have its own copy of the frozen weights."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..findings import Finding
from ..models.patching import around
from ..models.tree import parameters_by_name, pretrained_models
from ..storage.shared_weights import SharedWeights
from ..text import size
from .managed import ManagedTrainer


def share_with_reference(trainer: ManagedTrainer) -> None:
    """Let the reference model use the frozen weights as they are held now. Call it whenever that has changed."""
    reference, history, options = trainer.reference_model, trainer.history, trainer.freezing
    if reference is None or options is None or _obstacle(trainer):
        return
    history.shared_with_reference = SharedWeights.of(reference, options.layers_path)
    # Until "auto" has chosen N, any weight may turn out to be frozen.
    frozen = history.selection.frozen if history.selection else parameters_by_name(trainer.model)
    history.shared_with_reference.share(trainer.model, frozen)


def notes_on_reference(trainer: ManagedTrainer) -> list[Finding]:
    """A note of what the reference model shares, or of why it shares nothing."""
    if trainer.reference_model is None:
        return []
    shared = trainer.history.shared_with_reference
    if shared and shared.n_bytes:
        message = f"the reference model shares {size(shared.n_bytes)} of frozen weights with the model that trains"
    else:
        reason = _obstacle(trainer) or "the model that trains has no frozen weight that equals one of them"
        message = f"the reference model keeps its own weights, as {reason}"
    return [Finding("reference", "note", message)]


def let_reference_follow_the_host(trainer: ManagedTrainer, undo: ExitStack) -> None:
    """Until `undo` closes, let TRL's sync_ref_model mix streamed weights into the reference model's on the device."""

    def sync(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with _AddingAcrossDevices():
            original(*args, **kwargs)

    for callback in trainer.callbacks if trainer.held_weights.is_streaming else ():
        if hasattr(callback, "sync_target_model"):
            undo.enter_context(around(callback, "sync_target_model", sync))


class _AddingAcrossDevices(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is torch.Tensor.add_:
            args = args[0], args[1].to(args[0].device)
        return function(*args, **kwargs or {})


def _obstacle(trainer: ManagedTrainer) -> str | None:
    """Why the two models may not have the same tensors, or None."""
    if trainer.engine.shards_weights or trainer.engine.casts_weights:
        return f"{trainer.engine.name} holds each model by itself"
    if getattr(trainer.args, "sync_ref_model", False):
        return "sync_ref_model writes to them"
    if trainer.spans_devices:
        return "one process drives several devices"
    if type(trainer.reference_model) not in map(type, pretrained_models(trainer.model).values()):
        return "it is another kind of model"
    return None
