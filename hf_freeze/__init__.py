"""A frozen layer costs nothing, and a bad run says so in its first minute."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checkpoints.verify import verify_checkpoint
    from .findings import Finding, FreezeError, FreezeWarning
    from .freezing.apply import freeze
    from .lint.check import lint_config
    from .planning.plan import plan_memory
    from .trainer.arguments import FreezeArguments, FreezeTrainingArguments
    from .trainer.callbacks import FreezeTopN, LintConfig, VerifyCheckpoints

__version__ = "0.1.0"

__all__ = [
    "Finding",
    "FreezeArguments",
    "FreezeError",
    "FreezeTopN",
    "FreezeTrainingArguments",
    "FreezeWarning",
    "LintConfig",
    "VerifyCheckpoints",
    "freeze",
    "lint_config",
    "plan_memory",
    "verify_checkpoint",
]

# Names load on first use, so that importing the package does not import torch.
_HOMES = {
    "Finding": "findings",
    "FreezeArguments": "trainer.arguments",
    "FreezeError": "findings",
    "FreezeTopN": "trainer.callbacks",
    "FreezeTrainingArguments": "trainer.arguments",
    "FreezeWarning": "findings",
    "LintConfig": "trainer.callbacks",
    "VerifyCheckpoints": "trainer.callbacks",
    "freeze": "freezing.apply",
    "lint_config": "lint.check",
    "plan_memory": "planning.plan",
    "verify_checkpoint": "checkpoints.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
