"""Versions of the libraries underneath, read without importing them."""

import platform
from functools import cache
from importlib import metadata

from packaging.version import Version

from .findings import FreezeError

_REPORTED = ("torch", "transformers", "accelerate", "safetensors", "deepspeed", "peft", "trl")


@cache
def installed(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def older_than(package: str, release: str) -> bool:
    return Version(installed(package) or release).release < Version(release).release


def is_transformers_4() -> bool:
    return older_than("transformers", "5")


def require_extra(extra: str, purpose: str) -> None:
    if installed(extra) is None:
        raise FreezeError(f"{purpose} needs {extra}, which is not installed. Add it with: pip install {extra}")


def for_bug_report() -> str:
    lines = [f"python {platform.python_version()} on {platform.platform()}"]
    return "\n".join(lines + [f"{package} {installed(package) or 'not installed'}" for package in _REPORTED])
