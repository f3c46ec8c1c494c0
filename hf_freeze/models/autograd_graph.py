"""Walking the graph that a backward pass would take."""

import math
from collections.abc import Sequence

import torch
from torch.autograd.graph import Node


def graph_behind(starts: Sequence[Node | None]) -> list[Node]:
    """These nodes, and all that backward would run after them."""
    pending = list(starts)
    nodes: dict[Node, None] = {}  # a dict keeps their order
    while pending:
        node = pending.pop()
        if node is None or node in nodes:
            continue
        nodes[node] = None
        pending += [following for following, _ in node.next_functions]
    return list(nodes)


def is_leaf_node(node: Node) -> bool:
    """Whether it is the node that accumulates a leaf's gradient."""
    return hasattr(node, "variable")


def leaves_behind(output: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that a backward pass from `output` would give a gradient."""
    if output.grad_fn is None:
        return [output] if output.requires_grad else []
    return [node.variable for node in graph_behind([output.grad_fn]) if is_leaf_node(node)]


def divides_by(result: object, number: float) -> bool:
    """Whether the last step that made this tensor was to divide by the number, or to multiply by its inverse."""
    node = getattr(result, "grad_fn", None)
    operand = getattr(node, "_saved_other", None)
    if node is None or operand is None or operand.numel() != 1:
        return False
    return math.isclose(operand.item(), number if node.name().startswith("Div") else 1 / number, rel_tol=1e-6)
