"""Layer freezing for the Hugging Face Trainer, with memory plans, config lint and verified checkpoints."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .checkpoints.verifying.verify import verify_checkpoint
    from .findings import Finding, FreezeError, FreezeWarning
    from .freezing.apply import freeze
    from .lint.check import lint_config
    from .planning.plan import plan_memory
    from .storage.lazy_loading import lazy_weights
    from .trainer.arguments import FreezeArguments, FreezeTrainingArguments
    from .trainer.callbacks import FreezeTopN, LintConfig, VerifyCheckpoints

__version__ = "0.2.0"

__all__ = [
    "FreezeTopN",
    "LintConfig",
    "VerifyCheckpoints",
    "FreezeArguments",
    "FreezeTrainingArguments",
    "freeze",
    "lazy_weights",
    "lint_config",
    "plan_memory",
    "verify_checkpoint",
    "Finding",
    "FreezeError",
    "FreezeWarning",
]

# Names load on first use, so that importing the package does not import torch.
_NAMES_BY_MODULE = {
    "checkpoints.verifying.verify": ["verify_checkpoint"],
    "findings": ["Finding", "FreezeError", "FreezeWarning"],
    "freezing.apply": ["freeze"],
    "lint.check": ["lint_config"],
    "planning.plan": ["plan_memory"],
    "storage.lazy_loading": ["lazy_weights"],
    "trainer.arguments": ["FreezeArguments", "FreezeTrainingArguments"],
    "trainer.callbacks": ["FreezeTopN", "LintConfig", "VerifyCheckpoints"],
}


def __getattr__(name: str) -> Any:
    """Import the module that defines a public name, and return that name's object."""
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
