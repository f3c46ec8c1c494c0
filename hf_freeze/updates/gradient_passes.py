"""Unscaling and clipping gradients that are on the host. torch's own functions do the work, on the device.

On the host they would take as long as a step's computing, and give other last bits.
"""

import math
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils import clip_grads_with_norm_, get_total_norm
from torch.optim import Optimizer

from .host_state import HostState
from .round_trips import Visit, visit_in_turn

Flags = dict[torch.device, torch.Tensor]  # not zero if a gradient has overflowed


def clip_by_norm(
    host: HostState,
    known_norm: Callable[[torch.Tensor], torch.Tensor | None],
    weights: Iterable[torch.Tensor] | torch.Tensor,
    max_norm: float,
    norm_type: float = 2,
) -> torch.Tensor:
    """Do what clip_grad_norm_ would if all gradients were on the device. `known_norm` may spare one its way there."""
    weights = [weights] if isinstance(weights, torch.Tensor) else weights
    # A norm counts for as much in the total as its gradient, whose place it takes here.
    gradients = {weight: weight.grad for weight in weights if weight.grad is not None}
    on_host, unmeasured = [weight for weight in gradients if weight in host.weights], []
    for weight in on_host:
        if norm_type == 2 and (norm := known_norm(gradients[weight])) is not None:
            gradients[weight] = norm
        else:
            unmeasured.append(weight)

    def measure(weight: torch.Tensor, stand_in: torch.Tensor) -> None:
        gradients[weight] = get_total_norm([stand_in], norm_type)

    _for_each_gradient(host, unmeasured, measure, writes=False)
    total = get_total_norm(gradients.values(), norm_type)
    if max_norm == math.inf or max_norm / (total + 1e-6) >= 1:  # torch would multiply by 1
        return total
    clip_grads_with_norm_([weight for weight in gradients if weight not in host.weights], max_norm, total)
    _for_each_gradient(host, on_host, lambda _, stand_in: clip_grads_with_norm_(stand_in, max_norm, total), writes=True)
    return total


def unscale(host: HostState, original: Callable[..., Flags], optimizer: Optimizer, *args: Any) -> Flags:
    """Wraps the method of a GradScaler that unscales an optimizer's gradients and looks for an overflow."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"] if weight.grad is not None]
    flags = original(_as_optimizer([weight for weight in weights if weight not in host.weights]), *args)

    def unscale_one(_weight: torch.Tensor, stand_in: torch.Tensor) -> None:
        for device, flag in original(_as_optimizer([stand_in]), *args).items():
            flags[device] = flag.maximum(flags.get(device, flag))

    _for_each_gradient(host, [weight for weight in weights if weight in host.weights], unscale_one, writes=True)
    return flags


def _as_optimizer(weights: list[torch.Tensor]) -> SimpleNamespace:
    return SimpleNamespace(param_groups=[{"params": weights}])


def _for_each_gradient(
    host: HostState, weights: list[torch.Tensor], work: Callable[[torch.Tensor, torch.Tensor], None], writes: bool
) -> None:
    """Call `work` with each weight and a copy of its gradient on the device, which is also that copy's own `.grad`."""
    gradients: list[Any] = [weight.grad for weight in weights]

    def visit_one(index: int, visit: Visit) -> None:
        stand_in = visit.on_device["gradient"].detach()
        stand_in.grad = visit.on_device["gradient"]
        work(weights[index], stand_in)
        if writes:
            visit.send_back(gradients[index], stand_in)

    visit_in_turn([{"gradient": gradient} for gradient in gradients], host.link, visit_one)
