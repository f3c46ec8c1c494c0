"""The frameworks whose jobs we read and write, a module for each, and which of them a command is written for."""

from collections.abc import Collection, Mapping

from .axolotl import Axolotl
from .framework import ALL_LINEAR, Framework, Keys
from .llama_factory import LlamaFactory
from .own_script import OwnScript
from .swift import Swift
from .trl import Trl

__all__ = ["ALL_LINEAR", "FRAMEWORKS", "TRAINER", "TRL", "Framework", "Keys", "framework_of"]

TRL, TRAINER = Trl(), OwnScript()
# Of two that a job looks written for, the earlier has the more telling keys.
FRAMEWORKS = {framework.key: framework for framework in (LlamaFactory(), Swift(), Axolotl(), TRL, TRAINER)}


def framework_of(flags: Mapping[str, list[str]], programs: Collection[str] = ()) -> Framework:
    """Return the framework that one of the programs starts, or else that the flags look written for."""
    started = [framework for framework in FRAMEWORKS.values() if framework.program in programs]
    return next(iter(started), None) or next(each for each in FRAMEWORKS.values() if each.recognises(flags))
