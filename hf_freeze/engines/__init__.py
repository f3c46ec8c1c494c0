"""The training engines behind one interface, `Engine`. Nothing above this package asks which of them it has."""

from typing import TYPE_CHECKING

from ..config.settings import RunSettings
from ..config.values import number
from ..versions import is_transformers_4
from .base import Engine
from .deepspeed import DeepSpeed
from .fsdp import Fsdp1, Fsdp2

if TYPE_CHECKING:
    from accelerate import Accelerator


def engine_of(accelerator: "Accelerator") -> Engine:
    """The engine that accelerate will really build, which is not always the one that was asked for."""
    kind = accelerator.distributed_type.value
    if kind == "DEEPSPEED":
        return DeepSpeed(accelerator)
    if kind != "FSDP":
        return Engine(accelerator)
    if accelerator.state.fsdp_plugin.fsdp_version == 2:
        return Fsdp2(accelerator)
    return Fsdp1(accelerator)


def engine_for(settings: RunSettings) -> type[Engine]:
    """The kind of engine that a run with these settings has."""
    if settings.deepspeed is not None:
        return DeepSpeed
    if settings.fsdp is None:
        return Engine
    version = number(settings.fsdp.get("version"))
    if not version:
        version = 1 if is_transformers_4() else 2  # Trainer's default
    return Fsdp2 if version == 2 else Fsdp1
