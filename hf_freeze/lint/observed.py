"""What only a live model or scheduler can tell, found without disturbing either."""

import copy
import warnings
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, ReduceLROnPlateau

from ..config.settings import ModelFacts
from ..engines.tensors import full_numel, full_shape, is_zero3, local_part

_SAMPLES = 100
_MAX_SIMULATED_STEPS = 50_000


def model_facts(model: nn.Module) -> ModelFacts:
    weights = list(model.parameters())
    trainable = [weight for weight in weights if weight.requires_grad]
    parts = (local_part(weight) for weight in trainable[-40:] if len(full_shape(weight)) > 1 and not weight.is_meta)
    medians = sorted(part[:4096].float().abs().median().item() for part in parts if part.numel())
    return ModelFacts(
        trainable_dtypes=frozenset(str(weight.dtype).removeprefix("torch.") for weight in trainable),
        typical_weight=medians[len(medians) // 2] if medians else ModelFacts.typical_weight,
        partitioned_at_load=any(map(is_zero3, weights)),
        n_bytes=sum(full_numel(weight) * weight.element_size() for weight in weights),
    )


def rate_curve(scheduler: Any, steps: int) -> list[float] | None:
    """The rates of a copy that is run on a dummy optimizer. None where the schedule cannot be foreseen."""
    scheduler = getattr(scheduler, "scheduler", scheduler)
    can_jump = isinstance(scheduler, LambdaLR)
    foreseeable = isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)
    if not foreseeable or steps < 3 or (steps > _MAX_SIMULATED_STEPS and not can_jump):
        return None
    try:
        groups = [{**group, "params": [torch.zeros(1)]} for group in scheduler.optimizer.param_groups]
        dummy = torch.optim.Optimizer(copy.deepcopy(groups), dict(scheduler.optimizer.defaults))
        twin = copy.deepcopy(scheduler, {id(scheduler.optimizer): dummy})
        curve, done = [], 0
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for step in sorted({(steps - 1) * index // (_SAMPLES - 1) for index in range(_SAMPLES)}):
                if can_jump:
                    twin.last_epoch, done = step - 1, step - 1
                for _ in range(step - done):
                    twin.step()
                done = step
                curve.append(max(float(group["lr"]) for group in dummy.param_groups))
    except Exception:
        return None  # The user's own class, which need not survive being copied.
    return curve
