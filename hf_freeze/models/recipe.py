"""What another process needs to build a model's structure again, from the libraries' own code alone."""

from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import nn

from .adapters import adapter_configs, with_adapters
from .meta import attention_of, on_meta
from .tree import parameters_by_name, pretrained_models, unwrapped

# The second holds a model's own code, which the user has already chosen to run. Importing any other module could start
# the user's script a second time.
_IMPORTABLE = ("transformers.models.", "transformers_modules.")


@dataclass(frozen=True)
class ModelRecipe:
    model_class: tuple[str, str]
    config_class: tuple[str, str]
    config: dict[str, Any]
    attention: str | None
    dtype: torch.dtype
    adapters: dict[str, Any]
    is_wrapped: bool
    shapes: dict[str, tuple[int, ...]] | None  # what the result must have

    @classmethod
    def of(cls, model: nn.Module) -> "ModelRecipe":
        path, inner = next(iter(pretrained_models(model).items()), ("", unwrapped(model)))
        model_class, config = _importable(inner), inner.config
        settings = {key: value for key, value in config.to_dict().items() if key != "quantization_config"}
        # Any other kernel cannot be traced, and holds what SDPA does.
        attention = "eager" if attention_of(config) == "eager" else None
        shapes = {name: tuple(weight.shape) for name, weight in parameters_by_name(model).items()}
        dtype = next(weight.dtype for weight in inner.parameters() if weight.is_floating_point())
        return cls(
            model_class,
            _importable(config),
            settings,
            attention,
            dtype,
            deepcopy(adapter_configs(model)),
            bool(path),
            shapes,
        )

    def build(self) -> nn.Module:
        model_class, config_class = (
            getattr(import_module(m), name) for m, name in (self.model_class, self.config_class)
        )
        with on_meta():
            config = config_class.from_dict(self.config)
            model = model_class._from_config(config, dtype=self.dtype, attn_implementation=self.attention)
        model.tie_weights()
        with on_meta():
            model = with_adapters(model, self.adapters, self.is_wrapped)
        if self.shapes not in (None, {name: tuple(w.shape) for name, w in parameters_by_name(model).items()}):
            raise ValueError("the model is not the one that its config describes")
        return model


def _importable(instance: Any) -> tuple[str, str]:
    for kind in type(instance).__mro__:
        if kind.__module__.startswith(_IMPORTABLE):
            return kind.__module__, kind.__name__
    raise TypeError(f"{type(instance).__name__} is not a class of transformers")
