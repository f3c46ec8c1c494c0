"""Which model some files are read as: a class and a config, with no weights."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn

from ...checkpoints.records.record import Run
from ...models.meta import auto_classes_for, build_on_meta, parse_config, read_config
from .rope_spelling import readable_here

if TYPE_CHECKING:
    from transformers import PretrainedConfig


@dataclass(frozen=True)
class Blueprint:
    """What a config.json holds, and the folder with any code that it names."""

    settings: dict[str, Any]
    home: Path
    trust_remote_code: bool

    @classmethod
    def of_folder(cls, folder: Path, trust_remote_code: bool) -> "Blueprint":
        return cls(read_config(str(folder)), folder, trust_remote_code)

    def config(self) -> "PretrainedConfig":
        """Return a new config object."""
        return parse_config(readable_here(self.settings), self.home, self.trust_remote_code)

    def build(self, dtype: torch.dtype = torch.float32, auto_class: str | None = None) -> nn.Module:
        """Build the model on the meta device."""
        return build_on_meta(self.config(), self.trust_remote_code, dtype, auto_class)

    def with_settings(self, **changes: Any) -> "Blueprint":
        return replace(self, settings=self.settings | changes)

    @property
    def class_name(self) -> str:
        """The class that the config names, or "" if it names none."""
        names = self.settings.get("architectures")
        return str(names[0]) if isinstance(names, list) and names and str(names[0]).isidentifier() else ""

    def knows_class(self, name: str) -> bool:
        """Whether a class of this name is transformers', or is in code that the config names."""
        return hasattr(transformers, name) or bool(auto_classes_for(name, self.config()))

    def as_trained_in(self, run: Run) -> "Blueprint":
        """Return it with the class that a run trained or, if that cannot be built, the nearest one that can."""
        is_known = self.knows_class(run.model_class)
        can_build = is_known and (self.trust_remote_code or hasattr(transformers, run.model_class))
        return self.with_settings(
            architectures=[run.model_class if can_build or not run.stock_class else run.stock_class]
        )


def path_to_config_of(kind: type, config: "PretrainedConfig") -> tuple[str, ...] | None:
    """Return the keys that lead to the part of a config that is of this class: none if it is itself; else None."""
    if type(config).__name__ == kind.__name__:
        return ()
    for key, part in sub_configs(config).items():
        path = path_to_config_of(kind, part)
        if path is not None:
            return (key, *path)
    return None


def sub_configs(config: "PretrainedConfig") -> dict[str, "PretrainedConfig"]:
    """Return the configs of a model's parts, such as its text_config, by key."""
    return {key: value for key, value in vars(config).items() if isinstance(value, transformers.PretrainedConfig)}
