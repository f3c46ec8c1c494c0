"""The effective settings of a live Trainer."""

import math
import os
from contextlib import suppress
from typing import Any

from ..config.settings import RunSettings, known_arguments, truth
from ..config.sources import SettingsAndFindings
from ..engines import ranks
from ..planning import hardware
from .internals import TrainerAccess


def describe_run(trainer: TrainerAccess) -> SettingsAndFindings:
    args = trainer.args
    patchers = _memory_savers(trainer)
    settings = RunSettings(
        _arguments(trainer) | ({"use_liger_kernel": True} if "liger_kernel" in patchers else {}),
        world_size=args.world_size,
        data_parallel=args.n_gpu > 1,
        ranks_per_machine=ranks.on_this_machine(),
        checkpointed_by_hand=_checkpointed_by_hand(trainer),
        padded=not any(getattr(args, name, False) for name in ("packing", "padding_free")),
        chunked_loss=trainer.chunks_its_loss,
        old_gpu=hardware.is_old_gpu(args.device),
        not_modelled=tuple(sorted(patchers - {"liger_kernel"})),
        total_steps=_total_steps(trainer),
    )
    return trainer.engine.describe(settings)


def wishes_for_fsdp(trainer: TrainerAccess) -> bool:
    """Whether FSDP was asked for, which does not mean that it is built."""
    return bool(trainer.args.fsdp or truth(os.environ.get("ACCELERATE_USE_FSDP")))


def _arguments(trainer: TrainerAccess) -> dict[str, Any]:
    arguments = known_arguments(trainer.args)
    if any(getattr(module, "gradient_checkpointing", False) is True for module in trainer.model.modules()):
        arguments["gradient_checkpointing"] = True
    arguments["use_cpu"] = trainer.args.device.type == "cpu"
    arguments["torch_compile"] = trainer.is_compiled
    if trainer.own_scheduler is not None or trainer.makes_own_scheduler:
        del arguments["lr_scheduler_type"]
    optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    with suppress(Exception):  # An optimizer of the user's own may be anything.
        if optimizer is not None and not trainer.engine.casts_weights:
            kind, group = type(optimizer).__name__.lower(), optimizer.param_groups[0]
            is_torch_adam = kind in ("adam", "adamw") and type(optimizer).__module__.startswith("torch.")
            arguments["optim"] = "adamw_torch" + "_fused" * bool(group.get("fused")) if is_torch_adam else kind
            arguments["learning_rate"] = float(group.get("initial_lr") or group.get("lr") or 0)
            arguments |= {"adam_epsilon": group["eps"]} if is_torch_adam else {}
    return arguments


def _checkpointed_by_hand(trainer: TrainerAccess) -> tuple[bool, ...]:
    flags: dict[type, list[bool]] = {}
    for module in (module for module in trainer.model.modules() if "gradient_checkpointing" in vars(module)):
        flags.setdefault(type(module), []).append(bool(module.gradient_checkpointing))
    return next((tuple(each) for each in flags.values() if any(each) and not all(each)), ())


def _memory_savers(trainer: TrainerAccess) -> set[str]:
    """The libraries among these that have patched the model."""
    homes = (getattr(module.forward, "__module__", None) or "" for module in trainer.model.modules())
    return {home.partition(".")[0] for home in homes} & {"liger_kernel", "unsloth", "unsloth_zoo", "cut_cross_entropy"}


def _total_steps(trainer: TrainerAccess) -> int | None:
    args = trainer.args
    if args.max_steps > 0:
        return int(args.max_steps)
    try:
        batches = math.ceil(len(trainer.dataset) / (args.train_batch_size * args.world_size))
    except Exception:
        return None
    return math.ceil(args.num_train_epochs * math.ceil(batches / args.gradient_accumulation_steps))
