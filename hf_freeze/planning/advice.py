"""What follows from an estimate: findings about the run, and the other ways to make it fit."""

import json
import shlex
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ..config.parsing import AUTO
from ..config.settings import OffloadVerdict, RunSettings
from ..config.sources import zero_config
from ..findings import Finding
from ..freezing.spacing import is_short_tail
from ..text import size, some
from .estimate import Estimate, Estimator, roomy, without_offload
from .hardware import Machine


@dataclass(frozen=True)
class Alternative:
    change: str
    flags: str  # with those of the alternatives before it
    peak_tensor_bytes: int
    fits: bool
    smallest_n: int | None
    host_bytes: int


def offload_verdict(estimator: Estimator, settings: RunSettings, n: int, limit: int) -> OffloadVerdict | None:
    if not (settings.offloaded("optimizer") or settings.offloaded("param")):
        return None
    bare, limit = without_offload(settings), int(roomy(settings, limit))
    fits = estimator.estimate(bare, n).total <= limit
    return OffloadVerdict(fits, None if fits else estimator.smallest_fit(bare, limit))


def how_to_fit(estimator: Estimator, settings: RunSettings, limit: float) -> str:
    """For a model that is loaded already, so by FreezeTopN's arguments alone."""
    n = estimator.smallest_fit(settings, limit := roomy(settings, limit))
    others = "`hf-freeze plan` ranks other recipes, with LoRA and streaming"
    if n is None:
        return f"Freezing alone is not enough. {others}."
    tail, last = estimator.select(n), f"{n} layers: FreezeTopN({n}) or --freeze_top_layers {n}."
    if not is_short_tail(estimator.model, tail):
        return f"Freeze {last}"
    first, k = estimator.with_options(n=AUTO, train_every=AUTO).choose(settings, limit)
    # The quality benchmark speaks only for about as many layers.
    if len(range(first, tail.stack.depth, k)) >= max(2, 0.75 * len(tail.spaced)):
        spaced = f"FreezeTopN({first}, train_every={k}) or --freeze_top_layers {first} --freeze_train_every {k}"
        return f"Space the trainable layers: {spaced}. {others}. For a faster step that learns less, freeze {last}"
    return f"{others}. For a run that learns less than those, freeze {last}"


def fit_findings(
    estimator: Estimator, settings: RunSettings, estimate: Estimate, machine: Machine, fix: Callable[[], str]
) -> Iterator[Finding]:
    limit, gaps = machine.gpu, estimator.not_modelled(settings)
    need = f"With {estimate.n} layers frozen this run is predicted to need {size(estimate.total)} on each device"
    if gaps:
        message = f"{need}, of {size(limit)}. That leaves out what is not modelled: {some(gaps, 9)}."
        yield Finding("not-modelled", "warning", message)
    elif estimate.total > limit:
        yield Finding("does-not-fit", "warning", f"{need}, and will not fit in {size(limit)}.", fix())
    if roomy(settings, limit) < estimate.total <= limit:
        message = f"{need}, {estimate.total / limit:.0%} of {size(limit)}. That is narrow: such runs have run out."
        yield Finding("narrow-fit", "warning", message, fix())
    if machine.host is not None and estimate.host_bytes > machine.host:
        message = (
            f"What is kept on the host needs {size(estimate.host_bytes)} of memory; there is {size(machine.host)}."
        )
        yield Finding("host-memory", "warning", message, "Freeze more layers, offload less, or offload to NVMe.")


def alternatives(estimator: Estimator, settings: RunSettings, n: int, machine: Machine) -> list[Alternative]:
    """Least harmful first, each on top of those before it, until the run fits with nothing more frozen."""

    def holds(n: int) -> bool:
        on_host = estimator.without_activations(settings, n).host_bytes if machine.host else 0
        return on_host <= (machine.host or 0) and estimator.fits(settings, n, machine.gpu)

    found: list[Alternative] = []
    flags: dict[str, str] = {}
    optimizer = settings.argument("optim")
    for change, slot, propose in _REMEDIES:
        if slot == "engine" and estimator.options.stream_weights:
            continue
        if propose is _offload and flags.pop("optimizer", ""):
            # An 8-bit optimizer does not run on the CPU.
            settings = settings.with_arguments(optim=optimizer)
        proposal = propose(settings)
        if proposal is None:
            continue
        settings, flags[slot] = proposal
        estimate = estimator.estimate(settings, n)
        fits = holds(n)
        smallest = next(filter(holds, estimator.choices()), None)
        written = " ".join(flags.values())
        found.append(Alternative(change, written, estimate.peak_tensor_bytes, fits, smallest, estimate.host_bytes))
        if fits:
            break
    return found


Proposal = tuple[RunSettings, str] | None


def _with_arguments(settings: RunSettings, **changes: Any) -> Proposal:
    flags = " ".join(f"--{name}" if value is True else f"--{name} {value}" for name, value in changes.items())
    return settings.with_arguments(**changes), flags


def _with_zero(settings: RunSettings, **changes: Any) -> Proposal:
    config = dict(settings.deepspeed or zero_config(0))
    block = config.get("zero_optimization")
    config["zero_optimization"] = {**(block if isinstance(block, dict) else {}), **changes}
    return replace(settings, deepspeed=config), deepspeed_flag(config)


def deepspeed_flag(config: Mapping[str, Any]) -> str:
    """Trainer takes the config itself in place of a path."""
    return f"--deepspeed {shlex.quote(json.dumps(config, separators=(',', ':'), default=str))}"


def _checkpointing(settings: RunSettings) -> Proposal:
    return None if settings.checkpointing else _with_arguments(settings, gradient_checkpointing=True)


def _smaller_batch(settings: RunSettings) -> Proposal:
    batch = settings.argument("per_device_train_batch_size")
    steps = batch * settings.argument("gradient_accumulation_steps")
    smaller = _with_arguments(settings, per_device_train_batch_size=1, gradient_accumulation_steps=steps)
    return smaller if batch > 1 else None


def _stage(stage: int) -> Callable[[RunSettings], Proposal]:
    def propose(settings: RunSettings) -> Proposal:
        applies = (settings.world_size or 1) > 1 and settings.fsdp is None and settings.zero_stage < stage
        return _with_zero(settings, stage=stage) if applies else None

    return propose


def _eight_bit(settings: RunSettings) -> Proposal:
    applies = settings.argument("optim").startswith("adamw_torch") and not settings.ds("optimizer")
    applies = applies and not settings.offloaded("optimizer")
    return _with_arguments(settings, optim="adamw_bnb_8bit") if applies else None


def _offload(settings: RunSettings) -> Proposal:
    if settings.offloaded("param"):
        return None
    if settings.fsdp is not None and (settings.world_size or 1) > 1:
        return replace(settings, fsdp={**settings.fsdp, "cpu_offload": True}), '--fsdp "full_shard offload"'
    cpu = {"device": "cpu"}
    return _with_zero(replace(settings, fsdp=None), stage=3, offload_optimizer=cpu, offload_param=cpu)


_REMEDIES: list[tuple[str, str, Callable[[RunSettings], Proposal]]] = [
    ("gradient checkpointing", "checkpointing", _checkpointing),
    ("a batch of 1, accumulated", "batch", _smaller_batch),
    ("ZeRO stage 2", "engine", _stage(2)),
    ("ZeRO stage 3", "engine", _stage(3)),
    ("an 8-bit optimizer", "optimizer", _eight_bit),
    ("offload to the CPU", "engine", _offload),
]
