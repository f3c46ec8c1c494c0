"""Changes to the Trainer's settings that make a run fit with no more layers frozen."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ...config.dialect import flags_for
from ...config.settings import RunSettings
from ...config.sources import zero_config
from .. import auto
from ..fitting import Fit, Trial


@dataclass(frozen=True)
class Alternative:
    """One change to the settings, and the memory that the run needs with it and all the changes before it."""

    change: str
    flags: str  # with those of the alternatives before it
    peak_tensor_bytes: int
    fits: bool
    smallest_n: int | None
    host_bytes: int


class _Proposal(NamedTuple):
    """Changed settings, and the flags that make the change."""

    settings: RunSettings
    flags: str


class _Remedy(NamedTuple):
    """One way to save memory."""

    description: str
    topic: str  # a later remedy's flags replace those of an earlier one on the same topic
    propose: Callable[[RunSettings], _Proposal | None]  # None if it does not apply


def alternatives(run: Trial) -> list[Alternative]:
    """Apply the remedies one on top of another, least harmful first, until the run fits."""
    settings = run.settings
    found = []
    flags_by_topic: dict[str, str] = {}
    users_optimizer = settings.argument("optim")
    for remedy in _REMEDIES:
        if remedy.topic == "engine" and run.estimator.options.stream_weights:
            continue
        if remedy.propose is _cpu_offload and "optimizer" in flags_by_topic:
            # An 8-bit optimizer does not run on the CPU.
            del flags_by_topic["optimizer"]
            settings = settings.with_arguments(optim=users_optimizer)
        proposal = remedy.propose(settings)
        if proposal is None:
            continue
        settings = proposal.settings
        flags_by_topic[remedy.topic] = proposal.flags
        changed = replace(run, settings=settings)
        alternative = Alternative(
            change=remedy.description,
            flags=" ".join(flags_by_topic.values()),
            peak_tensor_bytes=changed.estimate.peak_tensor_bytes,
            fits=changed.fit is not Fit.NO,
            smallest_n=auto.smallest_n(changed),
            host_bytes=changed.estimate.host_bytes,
        )
        found.append(alternative)
        if alternative.fits:
            break
    return found


def _change_arguments(settings: RunSettings, **changes: str | int) -> _Proposal:
    """Propose these values for Trainer's arguments, each as a flag of its own."""
    return _Proposal(settings.with_arguments(**changes), flags_for(**changes))


def _change_zero_options(settings: RunSettings, **changes: object) -> _Proposal:
    """Propose these zero_optimization options, in the user's DeepSpeed config or else in a new one."""
    config = dict(settings.deepspeed or zero_config(0))
    zero_options = config.get("zero_optimization")
    if not isinstance(zero_options, dict):
        zero_options = {}
    config["zero_optimization"] = {**zero_options, **changes}
    return _Proposal(replace(settings, deepspeed=config), flags_for(deepspeed=config))


def _gradient_checkpointing(settings: RunSettings) -> _Proposal | None:
    if settings.checkpointing:
        return None
    return _change_arguments(settings, gradient_checkpointing=True)


def _batch_of_one(settings: RunSettings) -> _Proposal | None:
    batch_size = settings.argument("per_device_train_batch_size")
    if batch_size <= 1:
        return None
    steps = batch_size * settings.argument("gradient_accumulation_steps")
    return _change_arguments(settings, per_device_train_batch_size=1, gradient_accumulation_steps=steps)


def _zero_stage(stage: int, settings: RunSettings) -> _Proposal | None:
    has_several_gpus = (settings.world_size or 1) > 1
    if has_several_gpus and settings.fsdp is None and settings.zero_stage < stage:
        return _change_zero_options(settings, stage=stage)
    return None


def _eight_bit_optimizer(settings: RunSettings) -> _Proposal | None:
    uses_torch_adamw = settings.argument("optim").startswith("adamw_torch") and not settings.ds("optimizer")
    if uses_torch_adamw and not settings.offloaded("optimizer"):
        return _change_arguments(settings, optim="adamw_bnb_8bit")
    return None


def _cpu_offload(settings: RunSettings) -> _Proposal | None:
    """Propose FSDP's offload for a multi-GPU FSDP run, or else ZeRO-3's. None if weights are offloaded already."""
    if settings.offloaded("param"):
        return None
    if settings.fsdp is not None and (settings.world_size or 1) > 1:
        offloaded = replace(settings, fsdp={**settings.fsdp, "cpu_offload": True})
        return _Proposal(offloaded, '--fsdp "full_shard offload"')
    cpu = {"device": "cpu"}
    return _change_zero_options(replace(settings, fsdp=None), stage=3, offload_optimizer=cpu, offload_param=cpu)


_REMEDIES = [
    _Remedy("gradient checkpointing", "checkpointing", _gradient_checkpointing),
    _Remedy("a batch of 1, accumulated", "batch", _batch_of_one),
    _Remedy("ZeRO stage 2", "engine", partial(_zero_stage, 2)),
    _Remedy("ZeRO stage 3", "engine", partial(_zero_stage, 3)),
    _Remedy("an 8-bit optimizer", "optimizer", _eight_bit_optimizer),
    _Remedy("offload to the CPU", "engine", _cpu_offload),
]
