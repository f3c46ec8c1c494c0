"""The effective settings of a live Trainer."""

import math
import os
from dataclasses import replace
from typing import Any

from ..config.settings import RunSettings, known_arguments, truth
from ..config.sources import Described, with_config
from ..engines.deepspeed import DeepSpeed
from ..engines.fsdp import Fsdp2
from ..findings import FreezeError
from .internals import Handle


def describe_run(handle: Handle) -> Described:
    settings = RunSettings(_arguments(handle), world_size=handle.args.world_size, total_steps=_total_steps(handle))
    engine = handle.engine
    if isinstance(engine, DeepSpeed):
        try:
            # The file has the line numbers and the duplicate keys; the engine's dict has the values in effect.
            path = str(handle.args.deepspeed or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE"))
            settings, findings = with_config(settings, path if os.path.isfile(path) else engine.config)
        except FreezeError:
            findings = []
        return replace(settings, deepspeed=engine.config), findings
    if isinstance(engine, Fsdp2):
        return replace(settings, fsdp=engine.described()), []
    asked_for_fsdp = handle.args.fsdp or truth(os.environ.get("ACCELERATE_USE_FSDP"))
    return replace(settings, fsdp={} if asked_for_fsdp and settings.world_size == 1 else None), []


def _arguments(handle: Handle) -> dict[str, Any]:
    arguments = known_arguments(handle.args)
    if handle.accelerator.mixed_precision in ("bf16", "fp16") and not isinstance(handle.engine, DeepSpeed):
        arguments[handle.accelerator.mixed_precision] = True
    if any(getattr(module, "gradient_checkpointing", False) is True for module in handle.model.modules()):
        arguments["gradient_checkpointing"] = True
    arguments["use_cpu"] = handle.args.device.type == "cpu"
    if handle.own_scheduler is not None or handle.overrides("create_scheduler", "create_optimizer_and_scheduler"):
        del arguments["lr_scheduler_type"]
    optimizer = getattr(handle.optimizer, "optimizer", handle.optimizer)
    if optimizer is not None and not isinstance(handle.engine, DeepSpeed):
        group = optimizer.param_groups[0]
        kind = type(optimizer).__name__.lower()
        is_torch_adam = kind in ("adam", "adamw") and type(optimizer).__module__.startswith("torch.")
        arguments["optim"] = "adamw_torch" + "_fused" * bool(group.get("fused")) if is_torch_adam else kind
        arguments["learning_rate"] = float(group.get("initial_lr") or group.get("lr") or 0)
        if is_torch_adam:
            arguments["adam_epsilon"] = group["eps"]
    return arguments


def _total_steps(handle: Handle) -> int | None:
    args = handle.args
    if args.max_steps > 0:
        return int(args.max_steps)
    try:
        batches = math.ceil(len(handle.dataset) / (args.train_batch_size * args.world_size))
    except TypeError:
        return None
    return math.ceil(args.num_train_epochs * math.ceil(batches / args.gradient_accumulation_steps))
