"""The training engines behind one interface, `Engine`. Nothing above this package asks which of them it has."""

from typing import Any

from ..config.settings import RunSettings, number
from ..versions import is_transformers_4
from .base import Engine
from .deepspeed import DeepSpeed
from .fsdp import Fsdp1, Fsdp2


def engine_of(accelerator: Any) -> Engine:
    """The engine that accelerate will really build, which is not always the one that was asked for."""
    kind = accelerator.distributed_type.value
    if kind == "FSDP":
        return (Fsdp2 if accelerator.state.fsdp_plugin.fsdp_version == 2 else Fsdp1)(accelerator)
    return (DeepSpeed if kind == "DEEPSPEED" else Engine)(accelerator)


def engine_for(settings: RunSettings) -> type[Engine]:
    """The kind of engine that a run with these settings has."""
    if settings.deepspeed is not None or settings.fsdp is None:
        return Engine if settings.deepspeed is None else DeepSpeed
    return Fsdp2 if (number(settings.fsdp.get("version")) or (1 if is_transformers_4() else 2)) == 2 else Fsdp1
