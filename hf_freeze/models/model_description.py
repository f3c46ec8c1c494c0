"""A picklable description of a model, from which another process can build its structure on the meta device."""

from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from .adapters import adapter_configs, with_adapters
from .meta import attention_of, on_meta
from .tree import parameters_by_name, pretrained_models, unwrapped

if TYPE_CHECKING:
    from peft import PeftConfig

# "transformers_modules" holds a model's remote code, which the user has already chosen to run. Importing any other
# module could start the user's script a second time.
_IMPORTABLE_PACKAGES = ("transformers.models.", "transformers_modules.")


class _ClassName(NamedTuple):
    """Where to import a class from."""

    module: str
    name: str

    def load(self) -> Any:
        """Import the class."""
        return getattr(import_module(self.module), self.name)


@dataclass(frozen=True)
class ModelDescription:
    """The classes, config and adapters of a model. Building it runs the libraries' code only, never the user's."""

    model_class: _ClassName
    config_class: _ClassName
    config: dict[str, Any]
    attention: str | None
    dtype: torch.dtype
    adapters: dict[str, "PeftConfig"]
    is_wrapped: bool  # the transformers model is inside another module, such as a PeftModel
    shapes: dict[str, tuple[int, ...]] | None  # the weights that the built model must have; None skips that check

    @classmethod
    def of(cls, model: nn.Module) -> "ModelDescription":
        """Describe a model by the first transformers model in it."""
        inner_models = pretrained_models(model) or {"": unwrapped(model)}
        inner_path, inner = next(iter(inner_models.items()))
        model_class = _importable_class(inner)
        settings = dict(inner.config.to_dict())
        settings.pop("quantization_config", None)
        # None means the default, SDPA. Other kernels cannot be traced, and keep the same tensors as SDPA does.
        attention = "eager" if attention_of(inner.config) == "eager" else None
        dtype = next(weight.dtype for weight in inner.parameters() if weight.is_floating_point())
        return cls(
            model_class=model_class,
            config_class=_importable_class(inner.config),
            config=settings,
            attention=attention,
            dtype=dtype,
            adapters=deepcopy(adapter_configs(model)),
            is_wrapped=bool(inner_path),
            shapes=_weight_shapes(model),
        )

    def build(self) -> nn.Module:
        """Build the model, with its adapters, on the meta device."""
        model_class = self.model_class.load()
        config_class = self.config_class.load()
        with on_meta():
            config = config_class.from_dict(self.config)
            model = model_class._from_config(config, dtype=self.dtype, attn_implementation=self.attention)
        model.tie_weights()
        with on_meta():
            model = with_adapters(model, self.adapters, self.is_wrapped)
        if self.shapes is not None and self.shapes != _weight_shapes(model):
            raise ValueError("the model is not the one that its config describes")
        return model


def _weight_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in parameters_by_name(model).items()}


def _importable_class(instance: object) -> _ClassName:
    """Name the object's class, or its nearest base class that is safe to import."""
    for base in type(instance).__mro__:
        if base.__module__.startswith(_IMPORTABLE_PACKAGES):
            return _ClassName(base.__module__, base.__name__)
    raise TypeError(f"{type(instance).__name__} is not a class of transformers")
