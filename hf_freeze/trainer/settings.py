"""The effective settings of a live Trainer."""

import math
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import nn

from ..config.settings import RunSettings
from ..config.sources import SettingsAndFindings
from ..config.stepping import Stepping, stepping_by_class
from ..config.trainer_arguments import known_arguments
from ..config.values import truth
from ..engines import ranks
from ..planning import hardware
from ..updates.stepping_in_parts import stepping_of
from .managed import ManagedTrainer

_MEMORY_SAVERS = {"liger_kernel", "unsloth", "unsloth_zoo", "cut_cross_entropy"}


def describe_run(trainer: ManagedTrainer) -> SettingsAndFindings:
    """The settings that the run really has, and what was found wrong while its engine's config was read."""
    args, arguments = trainer.args, _arguments(trainer)
    patchers = _libraries_that_patched(trainer.model)
    if "liger_kernel" in patchers:
        arguments["use_liger_kernel"] = True
    is_packed = getattr(args, "packing", False) or getattr(args, "padding_free", False)
    settings = RunSettings(
        arguments,
        world_size=args.world_size,
        data_parallel=args.n_gpu > 1,
        ranks_per_machine=ranks.local_world_size(),
        checkpointed_by_hand=_partial_checkpointing(trainer.model),
        padded=not is_packed,
        chunked_loss=trainer.behaviour.chunks_its_loss,
        old_gpu=hardware.is_old_gpu(args.device),
        not_modelled=tuple(sorted(patchers - {"liger_kernel"})),
        total_steps=_total_steps(trainer),
        own_stepping=_own_stepping(trainer),
    )
    return trainer.engine.describe(settings)


def wishes_for_fsdp(trainer: ManagedTrainer) -> bool:
    """Whether FSDP was asked for, which does not mean that it is built."""
    return bool(trainer.args.fsdp or truth(os.environ.get("ACCELERATE_USE_FSDP")))


def _arguments(trainer: ManagedTrainer) -> dict[str, Any]:
    """The TrainingArguments, corrected by what the model, the optimizer and the scheduler show."""
    arguments = known_arguments(trainer.args)
    if any(getattr(module, "gradient_checkpointing", False) is True for module in trainer.model.modules()):
        arguments["gradient_checkpointing"] = True
    arguments["use_cpu"] = trainer.args.device.type == "cpu"
    arguments["torch_compile"] = trainer.is_compiled
    if trainer.own_scheduler is not None or trainer.behaviour.makes_own_scheduler:
        del arguments["lr_scheduler_type"]
    optimizer = trainer.bare_optimizer
    with suppress(Exception):  # an optimizer of the user's own may be anything
        if optimizer is not None and not trainer.engine.casts_weights:
            group = optimizer.param_groups[0]
            arguments |= _optimizer_arguments(type(optimizer), group)
            arguments["learning_rate"] = float(group.get("initial_lr") or group.get("lr") or 0)
        elif trainer.optimizer_to_make and not trainer.engine.casts_weights:
            arguments |= _optimizer_arguments(*trainer.optimizer_to_make)
    return arguments


def _own_stepping(trainer: ManagedTrainer) -> Stepping | None:
    """How the optimizer can be stepped, if it or its class is there to be seen."""
    if trainer.bare_optimizer is not None:
        return stepping_of(trainer.bare_optimizer)
    return stepping_by_class(*trainer.optimizer_to_make) if trainer.optimizer_to_make else None


def _optimizer_arguments(kind: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The TrainingArguments that would make such an optimizer, or else a name that tells the size of its state."""
    name = kind.__name__.lower()
    if name in ("adam", "adamw") and kind.__module__.startswith("torch."):
        usual = "adamw_torch_fused" if keywords.get("fused") else "adamw_torch"
        return {
            "optim": "adamw_amsgrad" if keywords.get("amsgrad") else usual,
            "adam_epsilon": keywords.get("eps", 1e-8),
        }
    if name in ("sgd", "rmsprop") and (keywords.get("momentum") or keywords.get("centered")):
        return {"optim": f"{name}_with_momentum"}
    return {"optim": f"{name}_8bit" if keywords.get("optim_bits") == 8 else name}


def _partial_checkpointing(model: nn.Module) -> tuple[bool, ...]:
    """For each layer, whether it is checkpointed, if only some are. Otherwise nothing."""
    flags_by_class = defaultdict(list)
    for module in model.modules():
        if "gradient_checkpointing" in vars(module):
            flags_by_class[type(module)].append(bool(module.gradient_checkpointing))
    for flags in flags_by_class.values():
        if any(flags) and not all(flags):
            return tuple(flags)
    return ()


def _libraries_that_patched(model: nn.Module) -> set[str]:
    """The memory-saving libraries from which some module of the model has its forward."""
    packages = set()
    for module in model.modules():
        home = getattr(module.forward, "__module__", None) or ""
        packages.add(home.partition(".")[0])
    return packages & _MEMORY_SAVERS


def _total_steps(trainer: ManagedTrainer) -> int | None:
    """The number of optimizer steps in the run, or None if the data set has no length."""
    args = trainer.args
    if args.max_steps > 0:
        return int(args.max_steps)
    try:
        batches = math.ceil(len(trainer.dataset) / (args.train_batch_size * args.world_size))
    except Exception:
        return None
    steps_per_epoch = math.ceil(batches / args.gradient_accumulation_steps)
    return math.ceil(args.num_train_epochs * steps_per_epoch)
