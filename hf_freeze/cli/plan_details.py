"""What `hf-freeze plan --verbose` adds: the assumptions, the parts, a chart, and all about each recipe."""

import math
from typing import TYPE_CHECKING

from ..text import count, size, spans
from .plan_text import recipe_details

if TYPE_CHECKING:
    from ..planning.plan import Plan

_CHART_ROWS, _CHART_WIDTH = 12, 44


def details(plan: "Plan") -> list[str]:
    """Return those as lines of text."""
    lines = ["", "Assumed:"]
    lines += [f"  {assumption}" for assumption in plan.assumptions]
    lines += ["", *_memory_table(plan)]
    lines += ["", *_chart(plan)]
    for number, recipe in enumerate(plan.recipes, 1):
        lines += ["", *recipe_details(number, recipe)]
        lines.append(
            f"  {count(recipe.trainable_parameters)} parameters train, in layers {spans(recipe.layers)}. "
            f"It needs {size(recipe.disk_bytes)} of disk."
        )
    return lines


def _memory_table(plan: "Plan") -> list[str]:
    """Lines that say what trains, and what that takes on each GPU, on the host and on disk."""
    spacing = ""
    if plan.train_every > 1:
        trainable_layers = range(plan.depth - 1, plan.n - 1, -plan.train_every)  # counted down from the last layer
        spacing = f" and train_every={plan.train_every} (layers {spans(trainable_layers)} train)"
    lines = [
        f"With {plan.n} of {plan.depth} layers frozen{spacing}, {count(plan.trainable_parameters)} of "
        f"{count(plan.total_parameters)} parameters train. On each GPU (the parts do not all peak together):"
    ]
    rows = {name.replace("_", " "): n_bytes for name, n_bytes in plan.parts.items()}
    if plan.loading_bytes:
        rows["while the model loads"] = plan.loading_bytes
    rows |= {"peak of the tensors": plan.peak_tensor_bytes, "overhead": plan.overhead_bytes, "in all": plan.total}
    for name, n_bytes in rows.items():
        lines.append(f"  {name:24}{size(n_bytes):>11}")
    lines.append(f"On the host: {size(plan.host_bytes)}. Disk for each checkpoint: {size(plan.checkpoint_bytes)}.")
    return lines


def _chart(plan: "Plan") -> list[str]:
    """A bar chart of GPU memory against the number of frozen layers, with a mark at the GPU's capacity."""
    columns_per_byte = _CHART_WIDTH / max(plan.gpu_memory_bytes, *plan.by_n.values(), 1)
    capacity_column = round(plan.gpu_memory_bytes * columns_per_byte)
    lines = [f"Memory against frozen layers (| is the card's {size(plan.gpu_memory_bytes)}):"]
    for n in _charted_layer_counts(plan):
        n_bytes = plan.by_n[n]
        length = max(1, round(n_bytes * columns_per_byte))
        bar = ("#" * length).ljust(_CHART_WIDTH)
        line = f"  {n:>4} {bar[:capacity_column]}|{bar[capacity_column:]}{size(n_bytes):>11}"
        if n == plan.smallest_n:
            line += "  <- fewest that fit"
        lines.append(line)
    return lines


def _charted_layer_counts(plan: "Plan") -> list[int]:
    """Choose the numbers of frozen layers that get a bar in the chart.

    They are about _CHART_ROWS evenly spaced ones, plus the largest, the smallest that fits, and the one planned for.
    """
    counts = list(plan.by_n)  # `by_n` maps a number of frozen layers to the bytes needed on each GPU
    stride = max(1, math.ceil(len(counts) / _CHART_ROWS))
    shown = {*counts[::stride], *counts[-1:], plan.smallest_n, plan.n}
    return [n for n in counts if n in shown]
