"""Find mixture-of-experts blocks by their shapes: equal experts beside a router that has one output for each."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ..engines.tensors import full_shape
from ..models.tree import ancestor_paths, is_within, join, modules_by_path, parameters_by_name
from .stack import Stack

# A router may have this many outputs more than there are experts: some also score shared experts, or choosing none.
_EXTRA_ROUTES = 2
# A router is looked for under the parent and the grandparent of its experts.
_ROUTER_SEARCH_LEVELS = 2
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)

_Shape = tuple[int, ...]


@dataclass(frozen=True)
class ExpertBlock:
    """Where one mixture-of-experts block is."""

    path: str  # router and experts together; fused experts alone where that would be the whole layer
    experts_path: str
    separate_experts: bool  # one module each, so an expert that no token chose is never called


def find_expert_blocks(model: nn.Module, stack: Stack) -> list[ExpertBlock]:
    """Return the mixture-of-experts blocks of all layers."""
    modules = modules_by_path(model)
    blocks: dict[str, ExpertBlock] = {}
    for layer_path in stack.layer_paths:
        for block in _blocks_in_layer(modules[layer_path], layer_path):
            blocks[block.experts_path] = block
    return list(blocks.values())


def _blocks_in_layer(layer: nn.Module, layer_path: str) -> Iterator[ExpertBlock]:
    """Yield a block for each outermost module in the layer that holds experts and has a router nearby."""
    shapes = {name: full_shape(weight) for name, weight in parameters_by_name(layer).items()}
    last_experts_path = None
    for path, module in modules_by_path(layer).items():  # paths relative to the layer, parents first
        is_inside_experts = last_experts_path is not None and is_within(path, last_experts_path)
        if not path or is_inside_experts:
            continue
        router_owner = _ancestor_with_router(path, module, shapes)
        if router_owner is None:
            continue
        last_experts_path = path
        experts_path = join(layer_path, path)
        separate_experts = isinstance(module, _CONTAINERS)
        block_path = join(layer_path, router_owner)
        # The router sits directly in the layer, so fused experts are a block by themselves, not the whole layer.
        if block_path == layer_path and not separate_experts:
            block_path = experts_path
        yield ExpertBlock(block_path, experts_path, separate_experts)


def _ancestor_with_router(path: str, module: nn.Module, shapes: dict[str, _Shape]) -> str | None:
    """If the module holds experts, return the path of its closest ancestor that also holds a router for them."""
    expert_counts = _possible_expert_counts(module)
    if not expert_counts:
        return None
    closest_first = ancestor_paths(path)[::-1]
    for ancestor in closest_first[:_ROUTER_SEARCH_LEVELS]:
        for name, shape in shapes.items():
            is_beside_experts = is_within(name, ancestor) and not is_within(name, path)
            if is_beside_experts and _could_be_router(shape, expert_counts):
                return ancestor
    return None


def _could_be_router(shape: _Shape, expert_counts: set[int]) -> bool:
    """Whether this is the shape of a matrix with about one output for each expert."""
    if len(shape) != 2:
        return False
    outputs = min(shape)
    return any(count <= outputs <= count + _EXTRA_ROUTES for count in expert_counts)


def _possible_expert_counts(module: nn.Module) -> set[int]:
    """Return each number of experts that the module could hold, judging by its shapes. Empty if it can hold none."""
    if isinstance(module, _CONTAINERS):
        return _separate_expert_counts(module)
    shapes = [full_shape(weight) for weight in module.parameters(recurse=False)]
    counts: set[int] = set()
    if not isinstance(module, nn.Conv1d):  # its kernel has three dimensions too
        counts.update(shape[0] for shape in shapes if _is_stack_of_matrices(shape))
    has_equal_matrices = len(shapes) > 1 and len(shapes[0]) == 2 and len(set(shapes)) == 1
    if has_equal_matrices:
        # DBRX stacks its experts along the rows of plain matrices, so any divisor of the rows could be their number.
        rows, columns = shapes[0]
        counts.update(count for count in range(2, min(rows, columns)) if rows % count == 0)
    return counts


def _separate_expert_counts(container: nn.Module) -> set[int]:
    """Return {number of children} if the first two have weights of the same shapes, a matrix among them."""
    children = list(container.children())
    if len(children) < 2:
        return set()
    first_shapes = [full_shape(weight) for weight in children[0].parameters()]
    second_shapes = [full_shape(weight) for weight in children[1].parameters()]
    has_matrix = any(len(shape) > 1 for shape in first_shapes)
    if has_matrix and first_shapes == second_shapes:
        return {len(children)}
    return set()


def _is_stack_of_matrices(shape: _Shape) -> bool:
    """Whether the shape looks like (experts, rows, columns), as fused experts have."""
    return len(shape) == 3 and min(shape) > 1 and shape[0] <= max(shape[1:])


def give_every_expert_a_gradient(model: nn.Module, blocks: list[ExpertBlock]) -> list[RemovableHandle]:
    """Add hooks that give an expert a gradient of zeros when no token chose it, and return their handles.

    Ranks that route differently would otherwise reduce different tensors, in different orders, and hang.
    """
    modules = modules_by_path(model)
    paths = dict.fromkeys(block.path for block in blocks if block.separate_experts)  # each once, in order
    return [modules[path].register_forward_pre_hook(_link_input_to_weights) for path in paths]


def _link_input_to_weights(block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """Forward pre-hook: make the block's input depend on all its trainable weights in the autograd graph."""
    weights = [weight for weight in block.parameters() if weight.requires_grad]
    if not weights or not args or not torch.is_grad_enabled():
        return None
    hidden = _ZeroGradients.apply(args[0], *weights)
    return (hidden, *args[1:])


class _ZeroGradients(torch.autograd.Function):
    """Passes a hidden state through unchanged, and in backward adds zeros to each weight's gradient.

    It sits at the block's input, so its backward runs last and the weights' gradients complete in one fixed order.
    """

    @staticmethod
    def forward(ctx: Any, hidden: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
        """Return a copy of `hidden`."""
        ctx.layouts = [(weight.dtype, weight.shape) for weight in weights]
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the gradient of `hidden` as it is, and zeros for each weight."""
        # An expanded scalar takes no memory.
        zeros = [gradient.new_zeros((), dtype=dtype).expand(shape) for dtype, shape in ctx.layouts]
        return (gradient, *zeros)
