"""What `hf-freeze run` asks of the processes that it starts, as those processes read it."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..findings import FreezeError
from .flags import FreezeFlags, options_from
from .options import Options

VARIABLE = "HF_FREEZE_REQUEST"
VERSION = 1


def requested_options() -> list[Options]:
    """The options for every Trainer in this process. There are none unless `hf-freeze run` started it."""
    request = _received()
    return options_from(FreezeFlags(**request["flags"])) if request else []


def mark_as_frozen() -> None:
    """Tell `hf-freeze run`, if it started this process, that a model was frozen."""
    if request := _received():
        with suppress(OSError):  # this process has outlived the command
            Path(request["mark"]).touch()


def _received() -> dict[str, Any] | None:
    request: dict[str, Any] | None = json.loads(os.environ.get(VARIABLE) or "null")
    if request and request["version"] != VERSION:
        raise FreezeError("`hf-freeze run` is of another release than this process's hf_freeze. Install the same.")
    return request
