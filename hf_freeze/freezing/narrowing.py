"""Holding frozen fp32 matrices in the autocast dtype, where that changes no value and no result."""

import dis
import inspect
import re
from collections.abc import Iterable
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..models import torch_internals
from ..models.tree import parameters_by_name

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CHUNK = 2**22
_NARROW_ORIGINALS = "_hf_freeze_narrow"


def candidates(model: nn.Module, frozen: Iterable[str]) -> dict[str, nn.Parameter]:
    """Frozen fp32 matrices whose every user is a module that we know how to keep exact."""
    unsupported = {
        id(weight)
        for module in model.modules()
        for weight in module.parameters(recurse=False)
        if not _is_supported(module, weight)
    }
    for parent in model.modules():
        kind: type = type(parent)
        if names := _read_directly(kind):
            read = (module for path, module in parent.named_modules() if path.rpartition(".")[2] in names)
            unsupported.update(id(weight) for module in read for weight in module.parameters(recurse=False))
    weights = parameters_by_name(model)
    plain = (name for name in frozen if type(weights[name]) is nn.Parameter and weights[name].dtype == torch.float32)
    return {name: weights[name] for name in plain if id(weights[name]) not in unsupported}


def is_lossless(weight: torch.Tensor, dtype: torch.dtype) -> bool:
    chunks = weight.detach().flatten().split(_CHUNK)
    return not weight.is_meta and all(torch.equal(chunk.to(dtype).float(), chunk) for chunk in chunks)


def keep_exact(model: nn.Module, narrowed: Iterable[torch.Tensor]) -> list[RemovableHandle]:
    """Hooks with which the users of these narrowed weights compute what they did with the fp32 ones."""
    handles, weights = [], set(narrowed)
    for module in model.modules():
        if weights.isdisjoint(module.parameters(recurse=False)):
            continue
        if type(module).forward is nn.Embedding.forward:
            handles.append(module.register_forward_hook(_widen_output, prepend=True))
        else:
            handles.append(module.register_forward_pre_hook(_widen_weights))
            handles.append(module.register_forward_hook(_restore_weights, always_call=True))
    return handles


def convert(weights: Iterable[nn.Parameter], dtype: torch.dtype) -> None:
    for weight in weights:
        weight.data = weight.data.to(dtype)


def _autocasts(module: nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D

    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def _is_supported(module: nn.Module, weight: torch.Tensor) -> bool:
    if isinstance(module, nn.Embedding):
        return module.max_norm is None
    is_expert_bank = weight.ndim == 3 and min(weight.shape) > 1 and not isinstance(module, nn.Conv1d)
    return is_expert_bank or (weight.ndim == 2 and _autocasts(module))


@cache
def _read_directly(kind: type) -> frozenset[str]:
    """Each `part` of a `part.weight` in a class's code. Such a read goes around our hooks, as T5's and Mamba's do."""
    names = set()
    members = [item for owner in kind.__mro__ if owner is not nn.Module for item in vars(owner).items()]
    for name, member in members:
        if inspect.isfunction(member) and not re.search("init|tie|resize|embeddings|prune|adapter", name):
            code = getattr(inspect.unwrap(member), "__code__", member.__code__)
            loads = [step.argval if step.opname == "LOAD_ATTR" else None for step in dis.get_instructions(code)]
            names |= {part for part, attribute in pairwise(loads) if part and attribute == "weight"}
    return frozenset(names)


def _widen_output(_module: nn.Module, _args: Any, output: torch.Tensor) -> torch.Tensor:
    return output.float()


def _widen_weights(module: nn.Module, _args: Any) -> None:
    """Autocast would make the very tensor that we hold. Any other code is lent an fp32 copy for this call."""
    table = torch_internals.own_parameters(module)
    narrow = {name: w for name, w in table.items() if w is not None and w.element_size() == 2 and not w.requires_grad}
    if narrow and not (_autocasts(module) and torch.is_autocast_enabled(module.weight.device.type)):
        vars(module)[_NARROW_ORIGINALS] = narrow
        table.update({name: weight.float() for name, weight in narrow.items()})


def _restore_weights(module: nn.Module, *_: Any) -> None:
    torch_internals.own_parameters(module).update(vars(module).pop(_NARROW_ORIGINALS, {}))
