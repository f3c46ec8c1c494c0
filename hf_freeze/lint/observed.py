"""Measuring a live model and its learning-rate scheduler for the rules, without changing either."""

import copy
import warnings

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ..config.settings import ModelFacts
from ..engines.tensors import full_numel, full_shape, is_zero3, local_part

_CURVE_POINTS = 100
_MAX_SIMULATED_STEPS = 50_000
_SAMPLED_WEIGHTS = 40
_SAMPLED_VALUES = 4096  # of each weight


def model_facts(model: nn.Module, keeps_small_updates: bool) -> ModelFacts:
    """Collect what the rules need to know about a live model."""
    weights = list(model.parameters())
    trainable = [weight for weight in weights if weight.requires_grad]
    return ModelFacts(
        trainable_dtypes=frozenset(str(weight.dtype).removeprefix("torch.") for weight in trainable),
        keeps_small_updates=keeps_small_updates,
        typical_weight=_typical_magnitude(trainable),
        partitioned_at_load=any(is_zero3(weight) for weight in weights),
        n_bytes=sum(full_numel(weight) * weight.element_size() for weight in weights),
    )


def _typical_magnitude(weights: list[nn.Parameter]) -> float:
    """Estimate the median absolute value in the weight matrices, from a sample of the last ones."""
    medians = []
    for weight in weights[-_SAMPLED_WEIGHTS:]:
        if len(full_shape(weight)) < 2 or weight.is_meta:
            continue
        values = local_part(weight)
        if values.numel():  # this rank's shard may be empty
            medians.append(values[:_SAMPLED_VALUES].float().abs().median().item())
    if not medians:
        return ModelFacts.typical_weight
    return sorted(medians)[len(medians) // 2]


def rate_curve(scheduler: object, steps: int) -> list[float] | None:
    """Return the learning rate at evenly spaced points of a run, or None if the schedule cannot be foreseen."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # accelerate wraps it
    if not isinstance(scheduler, LRScheduler) or isinstance(scheduler, ReduceLROnPlateau):
        return None
    is_too_slow = steps > _MAX_SIMULATED_STEPS and not isinstance(scheduler, LambdaLR)
    if steps < 3 or is_too_slow:
        return None
    try:
        return _simulate_rates(scheduler, steps)
    except Exception:
        return None  # The user's own class, which need not survive being copied.


def _simulate_rates(scheduler: LRScheduler, steps: int) -> list[float]:
    """Step a copy of the scheduler through the run on a dummy optimizer, and sample its highest rate."""
    groups = [{**group, "params": [torch.zeros(1)]} for group in scheduler.optimizer.param_groups]
    dummy_optimizer = torch.optim.Optimizer(copy.deepcopy(groups), dict(scheduler.optimizer.defaults))
    # The memo makes deepcopy put the dummy wherever the scheduler refers to the real optimizer.
    simulated = copy.deepcopy(scheduler, memo={id(scheduler.optimizer): dummy_optimizer})

    sampled_steps = sorted({(steps - 1) * index // (_CURVE_POINTS - 1) for index in range(_CURVE_POINTS)})
    rates = []
    previous_step = 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that the optimizer was never stepped
        for step in sampled_steps:
            if isinstance(scheduler, LambdaLR):  # its rate depends on the step alone, so it can skip ahead
                simulated.last_epoch = step - 1
                simulated.step()
            else:
                for _ in range(step - previous_step):
                    simulated.step()
            previous_step = step
            rates.append(max(float(group["lr"]) for group in dummy_optimizer.param_groups))
    return rates
