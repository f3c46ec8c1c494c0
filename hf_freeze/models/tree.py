"""Look up a model's modules, weights and tensors.

A path is a dotted name such as "model.layers.0", and "" is the root. Paths leave out the parts that torch.compile,
FSDP1 and checkpoint wrappers add, so they are the same before and after a model is wrapped.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

_WRAPPER_PARTS = frozenset({"_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
_SCALAR_TYPES = (bool, int, float, str)


@lru_cache(maxsize=2**16)
def plain_name(name: str) -> str:
    """Return a dotted name without the parts that wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_PARTS)


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside torch.compile, FSDP1 and checkpoint wrappers."""
    for name, child in module.named_children():
        if name in _WRAPPER_PARTS:
            return unwrapped(child)
    return module


def modules_by_path(model: nn.Module) -> dict[str, nn.Module]:
    """Map every path to its module. A shared module appears under each of its paths.

    A wrapper has the same path as the module inside it, and the innermost module is the one returned.
    """
    return {plain_name(name): module for name, module in model.named_modules(remove_duplicate=False)}


def path_of(module: nn.Module, model: nn.Module) -> str:
    """Return the first path of one of the model's modules."""
    return next(path for path, candidate in modules_by_path(model).items() if candidate is module)


def parameters_by_name(model: nn.Module, *, aliases: bool = False) -> dict[str, nn.Parameter]:
    """Map names to parameters. A tied weight appears under its first name only, or with `aliases` under all."""
    return {plain_name(name): weight for name, weight in model.named_parameters(remove_duplicate=not aliases)}


def join(*paths: str) -> str:
    """Join paths with dots, leaving out empty ones."""
    return ".".join(path for path in paths if path)


def is_within(name: str, path: str) -> bool:
    """Whether `name` is the module at `path`, or something inside it."""
    return not path or name == path or name.startswith(path + ".")


def ancestor_paths(path: str) -> list[str]:
    """Return the paths of a module's ancestors, from the root to its parent: "a.b.c" gives ["", "a", "a.b"]."""
    if not path:
        return []
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(len(parts))]


def parent_path(path: str) -> str:
    """Return the path of the module that directly holds this module or parameter."""
    return path.rpartition(".")[0]


def links_to(wanted: set[nn.Module], parent: nn.Module) -> list[tuple[nn.Module, str, nn.Module]]:
    """Each parent, attribute and child on the ways down to the wanted modules."""
    links = []
    for name, child in parent.named_children():
        below = [] if child in wanted else links_to(wanted, child)
        if below or child in wanted:
            links += [(parent, name, child), *below]
    return links


def trains(module: nn.Module) -> bool:
    """Whether any parameter of the module requires a gradient."""
    return any(weight.requires_grad for weight in module.parameters())


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    """Yield the tensors in a value, looking inside nested tuples, lists and mappings."""
    if isinstance(value, torch.Tensor):
        yield value
        return
    for item in _items_of(value):
        if isinstance(item, torch.Tensor):
            yield item
        elif item is not None:
            yield from tensors_in(item)


def _items_of(value: object) -> Iterable[object]:
    """Return the items of a tuple or list, the values of a mapping, and nothing for anything else."""
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, dict):
        return value.values()
    # This runs for every layer and batch, so the usual values leave before the slow check against Mapping.
    if value is None or isinstance(value, _SCALAR_TYPES):
        return ()
    if isinstance(value, Mapping):
        return value.values()
    return ()


def map_leaves(change: Callable[[Any], Any], value: Any, kind: type | tuple[type, ...]) -> Any:
    """Return nested tuples, lists and dicts with `change` applied to each item of this kind."""
    if isinstance(value, kind):
        return change(value)
    if type(value) is dict:
        return {key: map_leaves(change, item, kind) for key, item in value.items()}
    if not isinstance(value, (tuple, list)):
        return value
    items = [map_leaves(change, item, kind) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def needs_gradient(value: object) -> bool:
    """Whether any tensor in a nested value requires a gradient."""
    for tensor in tensors_in(value):  # noqa: SIM110 - any() is slower, and this runs for every layer
        if tensor.requires_grad:
            return True
    return False


def hidden_state(value: object) -> torch.Tensor | None:
    """Return the hidden state among a layer's arguments or results: by convention, the first floating-point tensor."""
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value  # the usual case, which needs no search
    for tensor in tensors_in(value):
        if tensor.is_floating_point():
            return tensor
    return None


def is_kv_cache(value: object) -> bool:
    """Whether a value is a key-value cache, or a state-space model's equivalent."""
    return hasattr(value, "get_seq_length") or hasattr(value, "conv_states")


def pretrained_models(model: nn.Module) -> dict[str, "PreTrainedModel"]:
    """Return the outermost transformers models in a module tree, by path."""
    from transformers import PreTrainedModel

    found: dict[str, PreTrainedModel] = {}
    for path, module in modules_by_path(model).items():
        if isinstance(module, PreTrainedModel) and not any(is_within(path, outer) for outer in found):
            found[path] = module
    return found


def token_embedding(model: nn.Module) -> nn.Module | None:
    """Return the model's input embedding, or None if it does not declare one."""
    try:
        embedding = model.get_input_embeddings()
    except (AttributeError, NotImplementedError):
        return None
    return embedding if isinstance(embedding, nn.Module) else None


def renamed_as_on_load(model: nn.Module, key: str) -> str:
    """Return the name for a key that transformers 4 saves in an older layout, as it does a vision model's."""
    for pattern, replacement in (getattr(model, "_checkpoint_conversion_mapping", None) or {}).items():
        if re.search(pattern, key):
            return re.sub(pattern, replacement, key)
    return key


def vocabulary_size(model: nn.Module) -> int | None:
    """Return the number of rows of the model's token embedding, or None if it has none."""
    embedding = token_embedding(model)
    return len(embedding.weight) if isinstance(embedding, nn.Embedding) else None


def text_config(model: nn.Module) -> "PretrainedConfig | Any":
    """Return the config of the text decoder, or else the model's own `config`, or else None."""
    config = getattr(model, "config", None)
    try:
        return config.get_text_config(decoder=True)  # type: ignore[union-attr]
    except (AttributeError, ValueError):
        return config


def frozen_names(model: nn.Module, *, aliases: bool = False) -> list[str]:
    """Return the names of the weights that do not require a gradient now, whoever froze them."""
    weights = parameters_by_name(model, aliases=aliases)
    return [name for name, weight in weights.items() if not weight.requires_grad]


def is_quantized(model: nn.Module) -> bool:
    """Whether the model's config has a quantization config."""
    config = getattr(model, "config", None)
    return getattr(config, "quantization_config", None) is not None
