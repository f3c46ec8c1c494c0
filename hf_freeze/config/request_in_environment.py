"""Reading, in a process that `hf-freeze run` started, the request that it left in the environment."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from ..findings import FreezeError
from .flags import FreezeFlags, options_from
from .options import Options

VARIABLE = "HF_FREEZE_REQUEST"
VERSION = 2  # of the request's format


class _Request(TypedDict):
    """The entries of the JSON in VARIABLE that are read here."""

    version: int
    flags: dict[str, Any]  # the fields of a FreezeFlags
    mark: str  # the path of the file to create once a model is frozen
    names_device_map: bool  # the command or its job file does
    framework: str  # the key of the one that the command is written for
    has_job_file: bool


def requested_options() -> list[Options]:
    """Return the options for every Trainer in this process. There are none unless `hf-freeze run` started it."""
    request = _read_request()
    if not request:
        return []
    return options_from(FreezeFlags(**request["flags"]))


def command_names_device_map() -> bool:
    """Whether the command that `hf-freeze run` started has a device map, among its flags or in its job file."""
    request = _read_request()
    return bool(request and request["names_device_map"])


def requested_dialect() -> tuple[str, bool] | None:
    """Return the framework of the command that `hf-freeze run` started, and whether that has a job file."""
    request = _read_request()
    if not request:
        return None
    return request["framework"], request["has_job_file"]


def mark_as_frozen() -> None:
    """Tell `hf-freeze run`, if it started this process, that a model was frozen."""
    request = _read_request()
    if request:
        with suppress(OSError):  # this process has outlived the command
            Path(request["mark"]).touch()


def _read_request() -> _Request | None:
    """Return the request that `hf-freeze run` put in the environment, or None. Raise if its version is not ours."""
    text = os.environ.get(VARIABLE)
    if not text:
        return None
    request: _Request | None = json.loads(text)
    if request and request["version"] != VERSION:
        raise FreezeError("`hf-freeze run` is of another release than this process's hf_freeze. Install the same.")
    return request
