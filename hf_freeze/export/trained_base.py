"""The base as the class that trained reads it, and whether the export can be of the base's own class."""

import json
from dataclasses import dataclass

from torch import nn

from ..findings import FreezeError
from .config.blueprint import Blueprint, path_to_config_of
from .weights.model_files import ModelFiles


@dataclass(frozen=True)
class TrainedBase:
    """`whole` is a base as its own config names it, and `files` the same with the class that trained."""

    whole: ModelFiles
    files: ModelFiles
    config_path: tuple[str, ...]  # from the base's config to the trained class's, such as ("text_config",)

    @classmethod
    def of(cls, whole: ModelFiles, trained: Blueprint) -> "TrainedBase":
        """Read a base with a blueprint's class, and the base's own config. Raise if the two are not of one family."""
        config = trained.config()
        path = path_to_config_of(type(config), whole.config)
        if path is None:
            raise FreezeError(f"{whole.folder} is a {whole.config.model_type}, and a {config.model_type} trained.")
        if not path and trained.class_name == type(whole.skeleton).__name__:
            return cls(whole, whole, path)
        return cls(whole, whole.read_as(blueprint_of_part(whole, path, trained.class_name)), path)

    @property
    def is_same_class(self) -> bool:
        return type(self.files.skeleton).__name__ == type(self.whole.skeleton).__name__

    @property
    def is_in_whole(self) -> bool:
        """Whether the trained class is the base's, or loads just a part of it: its body, or its language model."""
        if self.is_same_class:
            return True
        trained: nn.Module = self.files.skeleton
        is_a_module = any(type(module) is type(trained) for module in self.whole.skeleton.modules())
        is_language_model = bool(self.config_path) and trained.can_generate() and self.whole.skeleton.can_generate()
        has_every_weight = all(name in self.files.group_of for name, _ in trained.named_parameters())
        return bool(self.whole.blueprint.class_name) and has_every_weight and (is_a_module or is_language_model)


def blueprint_of_part(whole: ModelFiles, path: tuple[str, ...], class_name: str) -> Blueprint:
    """Return the blueprint of a class with the base's config, or with the part of it that `path` leads to."""
    if not path:
        return whole.blueprint.with_settings(architectures=[class_name])
    config = whole.blueprint.config()
    for key in path:
        config = getattr(config, key)
    settings = json.loads(config.to_json_string()) | {"architectures": [class_name]}
    if "quantization_config" in whole.blueprint.settings:
        settings["quantization_config"] = whole.blueprint.settings["quantization_config"]
    return Blueprint(settings, whole.blueprint.home, whole.blueprint.trust_remote_code)
