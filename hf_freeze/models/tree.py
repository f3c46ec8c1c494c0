"""Names and tensors of a module tree, the same with or without wrappers around its parts."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import nn

_WRAPPER_PARTS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})


@lru_cache(maxsize=2**16)
def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside torch.compile, FSDP1 and checkpoint wrappers."""
    for name, child in module.named_children():
        if name in _WRAPPER_PARTS:
            return unwrapped(child)
    return module


def modules_by_path(model: nn.Module) -> dict[str, nn.Module]:
    """Every path, so a shared module appears once for each. The innermost of a chain of wrappers wins."""
    return {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}


def parameters_by_name(model: nn.Module, *, aliases: bool = False) -> dict[str, nn.Parameter]:
    return {plain_name(name): weight for name, weight in model.named_parameters(remove_duplicate=not aliases)}


def join(*paths: str) -> str:
    return ".".join(path for path in paths if path)


def is_within(name: str, path: str) -> bool:
    return not path or name == path or name.startswith(path + ".")


def lineage(path: str) -> list[str]:
    """The paths of a module's ancestors, from the root ("") to its parent."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts))]


def trains(module: nn.Module) -> bool:
    return any(weight.requires_grad for weight in module.parameters())


def tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (tuple, list, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def needs_gradient(value: Any) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(value))


def hidden_state(value: Any) -> torch.Tensor | None:
    """The hidden state among a layer's arguments or results: by convention the first floating-point tensor."""
    return next((tensor for tensor in tensors_in(value) if tensor.is_floating_point()), None)


def is_kv_cache(value: Any) -> bool:
    return hasattr(value, "get_seq_length") or hasattr(value, "conv_states")


def pretrained_models(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost transformers models in a tree, by path."""
    from transformers import PreTrainedModel

    found: dict[str, nn.Module] = {}
    for path, module in modules_by_path(model).items():
        if isinstance(module, PreTrainedModel) and not any(is_within(path, outer) for outer in found):
            found[path] = module
    return found


def token_embedding(model: nn.Module) -> nn.Module | None:
    try:
        embedding = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return embedding if isinstance(embedding, nn.Module) else None


def text_config(model: nn.Module) -> Any:
    config = getattr(model, "config", None)
    try:
        return config.get_text_config(decoder=True)  # type: ignore[union-attr]
    except (AttributeError, ValueError):
        return config


def frozen_names(model: nn.Module, *, aliases: bool = False) -> list[str]:
    """The weights that take no gradient now, whoever froze them."""
    return [name for name, weight in parameters_by_name(model, aliases=aliases).items() if not weight.requires_grad]


def is_quantized(model: nn.Module) -> bool:
    return getattr(getattr(model, "config", None), "quantization_config", None) is not None
