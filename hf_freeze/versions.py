"""Versions of the libraries underneath, read without importing them."""

import platform
from functools import cache
from importlib import metadata

from packaging.version import Version

from .findings import FreezeError

_REPORTED = ("torch", "transformers", "accelerate", "safetensors", "deepspeed", "peft", "trl")


@cache
def installed(package: str) -> str | None:
    """Return a package's version, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def older_than(package: str, release: str) -> bool:
    """Whether a package is installed in a version before `release`. A pre-release counts as its final release."""
    version = installed(package)
    if not version:
        return False
    return Version(version).release < Version(release).release


def is_transformers_4() -> bool:
    """Whether the installed transformers is older than version 5."""
    return older_than("transformers", "5")


def require_extra(extra: str, purpose: str) -> None:
    """Raise, naming the `purpose` and the pip command, if an optional package is not installed."""
    if installed(extra) is None:
        raise FreezeError(f"{purpose} needs {extra}, which is not installed. Add it with: pip install {extra}")


def for_bug_report() -> str:
    """Return the versions of Python and of the libraries that we work with, one a line."""
    lines = [f"python {platform.python_version()} on {platform.platform()}"]
    for package in _REPORTED:
        lines.append(f"{package} {installed(package) or 'not installed'}")
    return "\n".join(lines)
