"""The text that `hf-freeze plan` prints."""

import math
from typing import TYPE_CHECKING

from ..text import count, size, some, spans

if TYPE_CHECKING:
    from ..planning.plan import Plan
    from ..planning.recipes import Recipe

_CHART_ROWS, _CHART_WIDTH = 12, 44
_HOW_TO_PASTE = (
    "Add the flags to your command, under `hf-freeze run`. LoRA and few layers want a higher rate than full tuning.\n"
    "--dtype, --use_peft, --lora_* and --load_in_4bit are TRL's flags; in a script of your own, load the model so."
)


def describe(plan: "Plan") -> list[str]:
    """The plan as lines of text: assumptions, memory, a chart, whether it fits, and what to run."""
    lines = ["Assumed:"]
    lines += [f"  {assumption}" for assumption in plan.assumptions]
    lines += ["", *_memory_table(plan)]
    lines += ["", *_chart(plan)]
    lines += ["", _verdict(plan)]
    if plan.recipes:
        lines += _recipe_list(plan)
    else:
        lines += _offload_advice(plan)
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


def _verdict(plan: "Plan") -> str:
    """One line that says whether the run fits."""
    need = f"{size(plan.total)} of {size(plan.gpu_memory_bytes)}"
    if plan.not_modelled:
        verdict = "It should fit" if plan.fits else "Whether it fits is not known"
        return f"{verdict}: {need}, leaving out {some(plan.not_modelled, 9)}, which is not modelled."

    codes = {finding.code for finding in plan.findings}
    if not plan.fits:
        verdict = "It does not fit"
    elif "narrow-fit" in codes:
        verdict = "It fits narrowly"
    else:
        verdict = "It fits"
    if "host-memory" in codes:
        need += f", and {size(plan.host_bytes)} on the host"
    if plan.smallest_n is None:
        return f"{verdict}: {need}. No number of frozen layers is enough by itself."
    return f"{verdict}: {need}. Fewest frozen layers that fit: {plan.smallest_n}."


def _recipe_list(plan: "Plan") -> list[str]:
    """The recipes that fit, numbered from the best, and how to use them."""
    lines = ["", "The best recipes that fit, by the quality that they keep and then by speed:"]
    for number, recipe in enumerate(plan.recipes, 1):
        lines += _recipe_lines(number, recipe)
    lines.append(_HOW_TO_PASTE)
    best = plan.recipes[0]
    is_lora_on_every_layer = not best.whole_layers and len(best.layers) == plan.depth
    if is_lora_on_every_layer:
        lines.append("Here LoRA on every layer is the better choice: freezing more would only cost quality.")
    return lines


def _recipe_lines(number: int, recipe: "Recipe") -> list[str]:
    """The lines of one numbered recipe: its name, what trains, the memory it needs, its caveats and its flags."""
    lines = [
        f"  {number}. {recipe.name}",
        f"     {count(recipe.trainable_parameters)} parameters train, in layers {spans(recipe.layers)}",
        f"     {size(recipe.gpu_bytes)} on each GPU, {size(recipe.host_bytes)} on the host, "
        f"{size(recipe.disk_bytes)} of disk",
    ]
    lines += [f"     - {caveat}" for caveat in recipe.caveats]
    lines.append(f"     {recipe.flags}")
    return lines


def _offload_advice(plan: "Plan") -> list[str]:
    """The ways to make the run fit by offloading to the host, for when no recipe fits."""
    lines = []
    for alternative in plan.alternatives:
        if alternative.fits and alternative.host_bytes:
            heading = f"As it is, your run would need a slow offload, and {size(alternative.host_bytes)} on the host:"
            lines += ["", heading, f"     {alternative.flags}"]
    return lines
