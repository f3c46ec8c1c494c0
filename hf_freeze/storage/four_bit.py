"""What streaming knows of bitsandbytes' 4-bit weights: their scales, and what its matrix product keeps."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def is_4bit(weight: object) -> bool:
    return type(weight).__name__ == "Params4bit" and getattr(weight, "quant_state", None) is not None


def scales_of(weight: Any) -> list[torch.Tensor]:
    """The tensors that a 4-bit weight needs besides its packed values."""
    return [getattr(owner, name) for owner, name in _places_of_scales(weight.quant_state)]


def _places_of_scales(state: Any) -> list[tuple[Any, str]]:
    """Each tensor of a QuantState, as its owner and its attribute. Scales that are quantized in turn have a second."""
    states = [state] if state.state2 is None else [state, state.state2]
    return [(owner, name) for owner in states for name, value in vars(owner).items() if torch.is_tensor(value)]


def rebuilt_from(weight: Any, packed: torch.Tensor, scales: Sequence[torch.Tensor]) -> nn.Parameter:
    """A 4-bit weight like this one, made of other tensors. `scales` are in the order of `scales_of`."""
    state = copy.copy(weight.quant_state)
    state.state2 = copy.copy(state.state2)
    for (owner, name), tensor in zip(_places_of_scales(state), scales, strict=True):
        setattr(owner, name, tensor)
    rebuilt = copy.copy(weight)
    rebuilt.data, rebuilt.quant_state, rebuilt.module = packed, state, None
    return rebuilt


def without_keeping_weight(layer: nn.Module, forward: Callable[..., Any], hidden: torch.Tensor) -> Any:
    """Wraps the forward of a 4-bit module in a streamed `layer`, so that the graph does not hold the weight's copy.

    bitsandbytes keeps the weight on its autograd context, where gradient checkpointing does not free it. Every layer
    would then stay on the device until backward. A reentrant checkpoint builds that graph only in backward.
    """
    # A streamed layer that backward crosses checkpoints itself, except in a sweep, where backward follows at once.
    is_in_sweep = not getattr(layer, "gradient_checkpointing", True)
    if is_in_sweep or not (torch.is_grad_enabled() and hidden.requires_grad):
        return forward(hidden)
    return checkpoint(forward, hidden, use_reentrant=True, preserve_rng_state=False)
