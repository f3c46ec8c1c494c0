"""Which fp32 matrices can be held in the autocast dtype with no value and no result changed."""

import dis
import gc
import inspect
import re
from functools import cache
from itertools import pairwise

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from ..models.adapters import belongs_to_adapter, parametrized_by_adapters
from ..models.tree import parameters_by_name

AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_CHUNK = 2**22


def narrowable(model: nn.Module) -> set[str]:
    """The matrices whose every user is a module that we know how to keep exact."""
    uses = ((module, weight) for module in model.modules() for weight in module.parameters(recurse=False))
    unsupported = {id(weight) for module, weight in uses if not _is_supported(module, weight)}
    unsupported.update(id(weight) for base in parametrized_by_adapters(model) for weight in base.parameters())
    for parent in model.modules():
        kind: type = type(parent)
        if names := read_directly(kind):
            read = (module for path, module in parent.named_modules() if path.rpartition(".")[2] in names)
            unsupported.update(id(weight) for module in read for weight in module.parameters(recurse=False))
    weights = parameters_by_name(model).items()
    plain = (name for name, weight in weights if type(weight) is nn.Parameter and id(weight) not in unsupported)
    return {name for name in plain if not belongs_to_adapter(model, name)}  # PEFT casts its input to their dtype


def is_lossless(weight: torch.Tensor, dtype: torch.dtype, device: torch.device | None = None) -> bool:
    """`device` does the work, a chunk at a time."""
    chunks = (chunk.to(device) for chunk in weight.detach().flatten().split(_CHUNK))
    changes = (not torch.equal(chunk.to(dtype).float(), chunk.float()) for chunk in chunks)
    return not weight.is_meta and (weight.dtype == dtype or not any(changes))


def is_averaged_in_fp32(model: nn.Module) -> bool:
    """Whether an AveragedModel holds an fp32 copy of this model, which it cannot update from another dtype."""
    shapes = [weight.shape for weight in model.parameters()]

    def find() -> bool:
        referrers = gc.get_referrers(AveragedModel, *AveragedModel.__subclasses__())
        copies = (list(item.parameters()) for item in referrers if issubclass(type(item), AveragedModel))
        return any([w.shape for w in weights if w.dtype == torch.float32] == shapes for weights in copies)

    return find() and (gc.collect(), find())[1]  # the first may have been garbage


def autocasts(module: nn.Module) -> bool:
    from transformers.pytorch_utils import Conv1D

    return type(module).forward in (nn.Linear.forward, Conv1D.forward)


def _is_supported(module: nn.Module, weight: torch.Tensor) -> bool:
    if isinstance(module, nn.Embedding):
        return module.max_norm is None
    return is_expert_bank(module, weight) or (weight.ndim == 2 and autocasts(module))


def is_expert_bank(module: nn.Module, weight: torch.Tensor) -> bool:
    """Whether this weight of the module is a stack of matrices, as fused experts are."""
    return weight.ndim == 3 and min(weight.shape) > 1 and not isinstance(module, nn.Conv1d)


@cache
def read_directly(kind: type) -> frozenset[str]:
    """Each `part` of a `part.weight` in a class's code. Such a read goes around our hooks, as T5's and Mamba's do."""
    names = set()
    members = [item for owner in kind.__mro__ if owner is not nn.Module for item in vars(owner).items()]
    for name, member in members:
        if inspect.isfunction(member) and not re.search("init|tie|resize|embeddings|prune|adapter", name):
            code = getattr(inspect.unwrap(member), "__code__", member.__code__)
            loads = [step.argval if step.opname == "LOAD_ATTR" else None for step in dis.get_instructions(code)]
            names |= {part for part, attribute in pairwise(loads) if part and attribute == "weight"}
    return frozenset(names)
