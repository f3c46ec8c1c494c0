"""The optimizer under Trainer: finding the one that it has built, and stepping that in parts where that is needed."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from ..config.stepping import Stepping
from ..engines import ranks
from ..findings import Finding, FreezeError, tell
from ..models.patching import around
from ..models.torch_internals import UNSCALING_METHOD
from ..models.tree import parameters_by_name
from ..storage.choose_storage import ways_to_keep_updates
from ..storage.link import link_to
from ..storage.storage_plan import StreamPlan
from ..updates.gradient_passes import clip_by_norm, unscale
from ..updates.host_state import HostState
from ..updates.stepping_in_parts import SteppingInParts, stepping_of
from .internals import Step
from .managed import ManagedTrainer


def host_state_of(trainer: ManagedTrainer, plan: StreamPlan) -> HostState:
    """What this plan leaves on the host, of all that trains."""
    streamer, weights = trainer.held_weights.streamer, parameters_by_name(trainer.model)
    link = streamer.link if streamer.weights else link_to(trainer.args.device)
    return HostState(link, streamer.trained, only_state=[weights[name] for name in plan.waiting_state])


def leave_state_where_it_is(trainer: ManagedTrainer, plan: StreamPlan, undo: ExitStack) -> None:
    """Until `undo` closes, keep accelerate from moving all the state that an optimizer has already to the device."""

    def prepare_optimizer(original: Step, optimizer: Optimizer, device_placement: bool | None = None) -> Optimizer:
        return original(optimizer, device_placement=False)

    if plan.trained or plan.waiting_state:
        undo.enter_context(around(trainer.accelerator, "prepare_optimizer", prepare_optimizer))


def step_in_parts(trainer: ManagedTrainer, plan: StreamPlan, undo: ExitStack) -> SteppingInParts | None:
    """Until `undo` closes, round updates to bf16 weights stochastically, and step the host's weights on the device.

    None if the run needs neither. All ranks call it, once the engine is built and any checkpoint is loaded.
    """
    if trainer.freezing is None or trainer.engine.casts_weights:
        return None
    optimizer, host = trainer.bare_optimizer, host_state_of(trainer, plan)
    name_step = _naming_steps_for_rounding(trainer)
    if trainer.freezing.stream_weights and trainer.engine.can_step_in_parts(stepping_of(optimizer)):
        host.settle(optimizer)
    elif host.with_state:
        raise FreezeError(
            f"What trains does not fit the GPU, and this Trainer's {type(optimizer).__name__} cannot be stepped in "
            "parts to stream it. Use AdamW, 8-bit AdamW or Adafactor, or freeze more layers."
        )
    if host.weights:
        accelerator = trainer.accelerator
        undo.enter_context(around(accelerator, "clip_grad_norm_", partial(_clip, trainer, host)))
        if accelerator.scaler is not None:
            undo.enter_context(around(accelerator.scaler, UNSCALING_METHOD, partial(unscale, host)))
    if not (name_step or host.with_state):
        return None
    stepping = SteppingInParts(optimizer, name_step, host)
    undo.enter_context(stepping)
    return stepping


def _clip(
    trainer: ManagedTrainer, host: HostState, _original: Step, parameters: Any, *args: Any, **kwargs: Any
) -> torch.Tensor:
    """Wraps accelerate's clipping, and never calls it."""
    trainer.accelerator.unscale_gradients()
    gradients = trainer.held_weights.streamer.gradients
    if trainer.behaviour.clips_its_own_way:  # and so may have edited a gradient through `.data`
        gradients.forget_norms()
    try:
        return clip_by_norm(host, gradients.norm_of, parameters, *args, **kwargs)
    finally:
        gradients.forget_norms()  # callbacks come next


def _naming_steps_for_rounding(trainer: ManagedTrainer) -> Callable[[], str] | None:
    """What gives each step's noise its key, or None if no weight is rounded stochastically."""
    if not (trainer.freezing and trainer.freezing.keeps_small_updates):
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
    return lambda: f"{seed} {trainer.state.global_step}"
