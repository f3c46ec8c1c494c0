"""The answer that `hf-freeze plan` prints: the verdict and the best recipes, on one screen."""

import textwrap
from typing import TYPE_CHECKING

from ..config.frameworks import FRAMEWORKS
from ..findings import Finding
from ..text import printable, size, some
from .plan_source import Source

if TYPE_CHECKING:
    from ..planning.plan import Plan
    from ..planning.recipes.recipe import Recipe

_DRAWBACK_WIDTH = 36
_LARGE_ON_DISK = 100 * 2**30
_MEASURED_CARD = "H100"


def answer(plan: "Plan", source: Source, chosen: int) -> list[str]:
    """Return the verdict, the table of recipes, and more about the recipe with the number `chosen`."""
    if _opens_with_a_recipe(plan, source):
        lines = [_best_run(plan), _about_the_plain_run(plan)]
    else:
        lines = [_verdict(plan), *_about_the_run(plan)]
    if source.data:
        lines += map(printable, source.data.summary(source.seq_len))
    elif source.absent_data:
        lines.append(printable(f"The data, {source.absent_data}, cannot be had here. --data FILE gives the hours."))
    if plan.recipes:
        lines += ["", "The best recipes that fit, by the quality that they keep:", *_table(plan.recipes)]
        lines += _on_whole_layers(plan.recipes)
        lines += ["", *recipe_details(chosen, plan.recipes[chosen - 1])]
    else:
        lines += _offload_advice(plan)
    if plan.tokens_per_second and (plan.fits or plan.recipes):
        kind = "predictions" if plan.card == _MEASURED_CARD else "estimates"
        samples = "your data's lengths" if source.data else "samples of full length"
        lines += ["", f"Speeds are {kind} for the {plan.card}, with {samples}. --gpu_memory names a card."]
    return lines


def _opens_with_a_recipe(plan: "Plan", source: Source) -> bool:
    return source.is_model_alone and bool(plan.recipes) and not plan.not_modelled


def other_findings(plan: "Plan", source: Source) -> list[Finding]:
    """Return the findings, without those that the verdict and the recipes already say."""
    said = ["does-not-fit", "narrow-fit", "not-modelled"] if plan.recipes else ["not-modelled"]
    if _opens_with_a_recipe(plan, source):  # these are about a run that nobody asked for
        said += ["host-memory", "disk-space", "bf16-rounding", "fp16-weights"]
    return [finding for finding in plan.findings if finding.code not in said]


def _best_run(plan: "Plan") -> str:
    """One line on the first recipe."""
    best = plan.recipes[0]
    in_all = f", for {_duration(best.hours)}" if best.hours else ""
    need = f"{size(best.gpu_bytes)} of {size(plan.gpu_memory_bytes)}"
    return f"The best run that fits is {_what_trains(best)}: {need}{in_all}."


def _about_the_plain_run(plan: "Plan") -> str:
    """One line on the run with no recipe, which the exit status and the JSON are about."""
    outcome = "fits too" if plan.fits else "does not fit"
    run = f"{FRAMEWORKS[plan.framework].name}'s {plan.task} training ({plan._method})"
    return f"With no recipe, {run} {outcome}: it needs {size(plan.total)}."


def _verdict(plan: "Plan") -> str:
    """One line that says whether the run fits."""
    need = f"{size(plan.total)} of {size(plan.gpu_memory_bytes)}"
    if plan.loading_bytes == plan.peak_tensor_bytes:
        need += " while the model loads"
    if plan.not_modelled:
        return f"No verdict, as this is not modelled: {some(plan.not_modelled, 30)}. The rest needs {need}."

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


def _about_the_run(plan: "Plan") -> list[str]:
    """Say how the run was read, which is a guess, and how fast it is if it fits."""
    run = f"{FRAMEWORKS[plan.framework].name}'s {plan.task} training ({plan._method})"
    lines = [f"Read as {run}; --verbose has the assumptions."]
    if plan.fits and plan.tokens_per_second:
        in_all = f", {_duration(plan.hours)} in all" if plan.hours else ""
        lines.append(f"A step takes {plan.step_seconds:.3g} s: {plan.tokens_per_second:,.0f} tokens a second{in_all}.")
        lines.append(f"The bottleneck is {plan.bottleneck}.")
    return lines


def _table(recipes: list["Recipe"]) -> list[str]:
    """One row for each recipe, under a heading. A column that no recipe has a value for is left out."""
    is_sharded = any(recipe._engine not in ("one process", "DDP") for recipe in recipes)
    is_disk_large = any(recipe.disk_bytes >= _LARGE_ON_DISK for recipe in recipes)
    columns = {
        "": [f"{number}." for number in range(1, len(recipes) + 1)],
        "What trains": [_what_trains(recipe) for recipe in recipes],
        "Batch": ["{} x {}".format(*recipe._batch) for recipe in recipes],
        "Sharding": [recipe._engine.replace("DDP", "none") if is_sharded else "" for recipe in recipes],
        "Each GPU": [size(recipe.gpu_bytes) for recipe in recipes],
        "Host": [size(recipe.host_bytes) if recipe.host_bytes else "-" for recipe in recipes],
        "Disk": [size(recipe.disk_bytes) if is_disk_large else "" for recipe in recipes],
        "Tokens/s": [f"{recipe.tokens_per_second:,.0f}" if recipe.tokens_per_second else "" for recipe in recipes],
        "Time": [_duration(recipe.hours) if recipe.hours else "" for recipe in recipes],
        "Main drawback": [_main_drawback(recipe) for recipe in recipes],
    }
    padded = []
    for heading, cells in columns.items():
        if any(cells):
            width = max(map(len, [heading, *cells]))
            align = str.ljust if heading in ("What trains", "Sharding", "Main drawback") else str.rjust
            padded.append([align(cell, width) for cell in (heading, *cells)])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _on_whole_layers(recipes: list["Recipe"]) -> list[str]:
    """Say when the first recipe is worth it, if it streams whole layers and LoRA is there to choose."""
    first = recipes[0]
    if not (first.whole_layers and first._keys["freeze_stream_weights"]) or all(r.whole_layers for r in recipes):
        return []
    return ["On instructions, tuned LoRA gains nearly as much. Whole layers are for new languages, domains, much data."]


def _what_trains(recipe: "Recipe") -> str:
    name = recipe.name.replace("with nothing frozen", "on every layer")
    return f"{name}, streamed" if recipe._keys["freeze_stream_weights"] else name


def _main_drawback(recipe: "Recipe") -> str:
    return textwrap.shorten(recipe.caveats[0], _DRAWBACK_WIDTH, placeholder="...") if recipe.caveats else "none"


def _duration(hours: float) -> str:
    if hours < 1:
        return f"{max(1, round(hours * 60))} min"
    return f"{hours:.1f} h" if hours < 72 else f"{hours / 24:,.0f} days"


def recipe_details(number: int, recipe: "Recipe") -> list[str]:
    """Lines with a recipe's learning rate, its bottleneck, its caveats and its flags."""
    lines = [f"Recipe {number}: learning rate {recipe.learning_rate:g} ({recipe.learning_rate_source})."]
    if recipe.bottleneck:
        lines.append(f"  The bottleneck is {recipe.bottleneck}.")
    if recipe.caveats:
        lines.append(f"  Note: {'; '.join(recipe.caveats)}.")
    return [*lines, f"  {recipe.flags}"]


def _offload_advice(plan: "Plan") -> list[str]:
    """The ways to make the run fit by offloading to the host, for when no recipe fits."""
    lines = []
    for alternative in plan.alternatives:
        if alternative.fits and alternative.host_bytes:
            heading = f"As it is, your run would need a slow offload, and {size(alternative.host_bytes)} on the host:"
            lines += ["", heading, f"     {alternative.flags}"]
    return lines
