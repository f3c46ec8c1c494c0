"""from_pretrained under `hf-freeze run --freeze_stream_weights`: lazy, and without a framework's default device map."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

from ..config.request_in_environment import command_names_device_map
from ..storage.lazy_loading import lazy_weights

# These put a model on the GPU unless they are told otherwise.
_FRAMEWORKS = ("trl", "llamafactory", "axolotl", "swift")
# These only pass on the device map that they are given.
_GO_BETWEENS = (
    "hf_freeze",
    "sitecustomize",
    "transformers",
    "transformers_modules",
    "peft",
    "liger_kernel",
    "modelscope",
)


def load_for_streaming(load: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Wraps from_pretrained. A device map of the user's own stays, and is refused if this is the model that trains."""
    if kwargs.get("device_map") is not None and _is_a_frameworks_default():
        kwargs["device_map"] = None
    with lazy_weights():
        return load(*args, **kwargs)


def _is_a_frameworks_default() -> bool:
    """Whether the device map of the call that is under way comes from a framework, and not from the user."""
    callers = [frame for frame in _callers() if _package_of(frame) not in _GO_BETWEENS]
    if command_names_device_map() or not callers or _package_of(callers[0]) not in _FRAMEWORKS:
        return False
    return not any(_has_device_map_in_arguments(frame) for frame in callers if _package_of(frame) == "trl")


def _callers() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _has_device_map_in_arguments(frame: FrameType) -> bool:
    """Whether a script has given one of TRL's trainers a device map, in its config's model_init_kwargs."""
    loading = getattr(frame.f_locals.get("args"), "model_init_kwargs", None)
    return isinstance(loading, Mapping) and loading.get("device_map") is not None
