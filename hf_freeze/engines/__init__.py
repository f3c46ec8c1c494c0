"""The training engines behind one small interface: see `Engine` in plain.py."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .plain import Engine


def engine_of(accelerator: Any) -> "Engine":
    """The engine that accelerate will really build, which is not always the one that was asked for."""
    from .deepspeed import DeepSpeed
    from .fsdp import Fsdp1, Fsdp2
    from .plain import Engine

    kind = accelerator.distributed_type.value
    if kind == "DEEPSPEED":
        return DeepSpeed(accelerator)
    if kind == "FSDP":
        return (Fsdp2 if accelerator.state.fsdp_plugin.fsdp_version == 2 else Fsdp1)(accelerator)
    return Engine(accelerator)
