"""Which fp32 matrices can be held in the autocast dtype with no value and no result changed."""

import dis
import gc
import inspect
import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import pairwise

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ..models.adapters import belongs_to_adapter, parametrized_by_adapters
from ..models.lazy_weight import is_lazy
from ..models.narrowed_weight import is_plain_parameter
from ..models.tree import parameters_by_name
from .stored_forms import maker_of

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CHUNK_ELEMENTS = 2**22
# Methods with these words in their names set a model up, and take no part in its forward pass.
_SET_UP_METHOD = re.compile("init|tie|resize|embeddings|prune|adapter")


def narrowable(model: nn.Module) -> set[str]:
    """The names of the matrices whose every user would compute the same if they were held in 16 bits."""
    excluded = set(map(id, _weights_that_must_stay(model)))
    names = set()
    for name, weight in parameters_by_name(model).items():
        is_plain = is_plain_parameter(weight) or is_lazy(weight)
        # PEFT casts an adapter's input to the adapter's dtype.
        if is_plain and id(weight) not in excluded and not belongs_to_adapter(model, name):
            names.add(name)
    return names


def _weights_that_must_stay(model: nn.Module) -> Iterator[torch.Tensor]:
    """Yield each weight that some code would use differently if it were held in 16 bits."""
    for module in model.modules():
        for weight in module.parameters(recurse=False):
            if not _can_keep_exact(module, weight):
                yield weight
        kind: type = type(module)
        if names := parts_read_directly(kind):
            for path, part in module.named_modules():
                if path.rpartition(".")[2] in names:
                    yield from part.parameters(recurse=False)
    for base in parametrized_by_adapters(model):
        yield from base.parameters()


def _can_keep_exact(module: nn.Module, weight: torch.Tensor) -> bool:
    """Whether the weight is of a kind that our hooks can narrow: an embedding, fused experts or a linear's matrix."""
    if isinstance(module, nn.Embedding):
        return module.max_norm is None
    return is_expert_bank(module, weight) or (weight.ndim == 2 and is_plain_linear(module))


def is_expert_bank(module: nn.Module, weight: torch.Tensor) -> bool:
    """Whether this weight of the module is a stack of matrices, as fused experts are."""
    return weight.ndim == 3 and min(weight.shape) > 1 and not isinstance(module, nn.Conv1d)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether the module is one matrix product, which autocast runs in 16 bits."""
    from transformers.pytorch_utils import Conv1D

    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def is_lossless(weight: torch.Tensor, dtype: torch.dtype, device: torch.device | None = None) -> bool:
    """Whether `dtype` can hold every value of the weight. `device` does the work, a chunk at a time."""
    if weight.is_meta:
        return False
    if weight.dtype == dtype:
        return True
    if maker := maker_of(weight):
        return maker.conversion.only_moves_values_of(dtype)
    for chunk in weight.detach().flatten().split(_CHUNK_ELEMENTS):
        chunk = chunk.to(device)
        if not torch.equal(chunk.to(dtype).float(), chunk.float()):
            return False
    return True


def is_averaged_in_fp32(model: nn.Module) -> bool:
    """Whether an AveragedModel holds an fp32 copy of this model, which it cannot update from another dtype."""
    shapes = [weight.shape for weight in model.parameters()]
    if not _has_fp32_average(shapes):
        return False
    gc.collect()  # what was found may have been garbage
    return _has_fp32_average(shapes)


def _has_fp32_average(shapes: list[torch.Size]) -> bool:
    """Whether any AveragedModel in this process has fp32 weights of these shapes."""
    # Nothing registers such a model, but every instance refers to its class.
    for item in gc.get_referrers(AveragedModel, *AveragedModel.__subclasses__()):
        if issubclass(type(item), AveragedModel):
            fp32_shapes = [weight.shape for weight in item.parameters() if weight.dtype == torch.float32]
            if fp32_shapes == shapes:
                return True
    return False


@cache
def parts_read_directly(kind: type) -> frozenset[str]:
    """The names of the submodules whose `.weight` a class's methods read directly, as T5's and Mamba's do.

    Such a read goes around the submodule's forward, and so around our hooks.
    """
    parts: set[str] = set()
    for owner in kind.__mro__:
        if owner is nn.Module:
            continue
        for name, member in vars(owner).items():
            if inspect.isfunction(member) and not _SET_UP_METHOD.search(name):
                parts |= _attributes_before_weight(member)
    return frozenset(parts)


def _attributes_before_weight(function: Callable[..., object]) -> set[str]:
    """The attributes that the function's bytecode loads just before it loads `.weight`."""
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    found = set()
    for first, second in pairwise(dis.get_instructions(code)):
        if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight":
            found.add(first.argval)
    return found
