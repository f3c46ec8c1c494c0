"""Mixture-of-experts blocks, found by shape: a bank of like experts beside a router with one output for each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..engines.tensors import full_shape
from ..models.tree import is_within, join, lineage, modules_by_path, parameters_by_name
from .stack import Stack

# Some routers also score shared experts, or the choice of none.
_EXTRA_ROUTES = 2


@dataclass(frozen=True)
class ExpertBlock:
    path: str  # router and experts together; the experts alone where that would be the whole layer
    experts_path: str
    separate_experts: bool  # one module each, so an expert that no token chose is never called


def find_expert_blocks(model: nn.Module, stack: Stack) -> list[ExpertBlock]:
    modules = modules_by_path(model)
    blocks: dict[str, ExpertBlock] = {}
    for layer_path in (path for paths in stack.layers for path in paths):
        layer = modules[layer_path]
        shapes = {name: full_shape(weight) for name, weight in parameters_by_name(layer).items()}
        last_bank = None
        for bank_path, bank in modules_by_path(layer).items():
            if not bank_path or (last_bank and is_within(bank_path, last_bank)):
                continue
            home = _routed_from(bank_path, bank, shapes)
            if home is not None:
                last_bank, full_path = bank_path, join(layer_path, bank_path)
                separate = isinstance(bank, (nn.ModuleList, nn.ModuleDict))
                path = join(layer_path, home) if home or separate else full_path
                blocks[full_path] = ExpertBlock(path, full_path, separate)
    return list(blocks.values())


def _routed_from(bank_path: str, bank: nn.Module, shapes: dict[str, tuple[int, ...]]) -> str | None:
    """The closest ancestor that also holds a router for this bank."""
    counts = set(_expert_counts(bank))
    for home in lineage(bank_path)[::-1][:2] if counts else ():
        beside = [s for name, s in shapes.items() if is_within(name, home) and not is_within(name, bank_path)]
        outputs = (min(shape) for shape in beside if len(shape) == 2)
        if any(0 <= output - count <= _EXTRA_ROUTES for output in outputs for count in counts):
            return home
    return None


def _expert_counts(bank: nn.Module) -> Iterator[int]:
    if isinstance(bank, (nn.ModuleList, nn.ModuleDict)):
        experts = [[full_shape(weight) for weight in expert.parameters()] for expert in bank.children()]
        if len(experts) > 1 and experts[0] == experts[1] and any(len(shape) > 1 for shape in experts[0]):
            yield len(experts)
        return
    own = [full_shape(weight) for weight in bank.parameters(recurse=False)]
    if not isinstance(bank, nn.Conv1d):
        yield from (shape[0] for shape in own if len(shape) == 3 and 1 < shape[0] <= max(shape[1:]) and min(shape) > 1)
    if len(own) > 1 and len(own[0]) == 2 and len(set(own)) == 1:
        # DBRX stacks its experts along the rows of plain matrices.
        rows, columns = own[0]
        yield from (count for count in range(2, min(rows, columns)) if rows % count == 0)


def give_every_expert_a_gradient(model: nn.Module, blocks: list[ExpertBlock]) -> list[RemovableHandle]:
    """Ranks that route differently would otherwise reduce different tensors, in different orders, and hang."""
    modules = modules_by_path(model)
    paths = dict.fromkeys(block.path for block in blocks if block.separate_experts)
    return [modules[path].register_forward_pre_hook(_tie_to_weights) for path in paths]


def _tie_to_weights(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    weights = [weight for weight in block.parameters() if weight.requires_grad]
    if not (weights and args and torch.is_grad_enabled()):
        return None
    return (_ZeroGradients.apply(args[0], *weights), *args[1:])


class _ZeroGradients(torch.autograd.Function):
    """Sits at the block's input, so it runs last and every weight's gradient completes in one fixed order."""

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        ctx.layouts = [(weight.dtype, weight.shape) for weight in weights]
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradient, *(gradient.new_zeros((), dtype=dtype).expand(shape) for dtype, shape in ctx.layouts)
