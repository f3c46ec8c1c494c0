"""Stochastic rounding under Trainer: finding the optimizer that it has built, and stepping that in parts."""

import torch

from ..config.stepping import Stepping
from ..engines import ranks
from ..findings import Finding, FreezeError, tell
from ..storage.choose_storage import ways_to_keep_updates
from ..updates.stepping_in_parts import SteppingInParts, stepping_of
from .managed import ManagedTrainer


def stepping_for_small_updates(trainer: ManagedTrainer) -> SteppingInParts | None:
    """Make the context in which updates to bf16 weights are rounded stochastically. None if the run needs none.

    All ranks call it, once the engine is built and any checkpoint is loaded.
    """
    if not (trainer.freezing and trainer.freezing.keeps_small_updates) or trainer.engine.casts_weights:
        return None
    optimizer = trainer.bare_optimizer
    stepping = stepping_of(optimizer)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    in_bf16 = [weight for weight in weights if weight.dtype == torch.bfloat16 and weight.requires_grad]
    if stepping is Stepping.COMPENSATES or not ranks.on_any(bool(in_bf16)):
        return None
    # Had its class been known before it was made, the weights would have masters.
    if not trainer.engine.can_step_in_parts(stepping):
        raise FreezeError(
            f"bf16 would round small updates away, and this Trainer's {type(optimizer).__name__} cannot be stepped "
            f"in parts to keep them. {ways_to_keep_updates()}"
        )
    tell(Finding("rounding", "note", "updates to bf16 weights are rounded stochastically, so that small ones add up"))
    seed = ranks.gather(trainer.args.seed)[0]  # a script may give each rank its own
    return SteppingInParts(optimizer, lambda: f"{seed} {trainer.state.global_step}")
