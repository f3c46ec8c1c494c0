"""A plan as a person reads it."""

from typing import TYPE_CHECKING

from ..text import count, size, some, spans

if TYPE_CHECKING:
    from ..planning.plan import Plan

_CHART_ROWS, _CHART_WIDTH = 12, 44
_HOW_TO_PASTE = (
    "Add the flags to your command, under `hf-freeze run`. LoRA and few layers want a higher rate than full tuning.\n"
    "--dtype, --use_peft, --lora_* and --load_in_4bit are TRL's flags; in a script of your own, load the model so."
)


def describe(plan: "Plan") -> list[str]:
    rows = {name.replace("_", " "): n_bytes for name, n_bytes in plan.parts.items()}
    rows |= {"peak of the tensors": plan.peak_tensor_bytes, "overhead": plan.overhead_bytes, "in all": plan.total}
    spaced = spans(range(plan.depth - 1, plan.n - 1, -plan.train_every))
    spacing = f" and train_every={plan.train_every} (layers {spaced} train)" if plan.train_every > 1 else ""
    lines = [
        "Assumed:",
        *(f"  {line}" for line in plan.assumptions),
        "",
        f"With {plan.n} of {plan.depth} layers frozen{spacing}, {count(plan.trainable_parameters)} of "
        f"{count(plan.total_parameters)} parameters train. On each GPU (the parts do not all peak together):",
        *(f"  {name:24}{size(n_bytes):>11}" for name, n_bytes in rows.items()),
        f"On the host: {size(plan.host_bytes)}. Disk for each checkpoint: {size(plan.checkpoint_bytes)}.",
        "",
        *_chart(plan),
        "",
        _verdict(plan),
    ]
    return lines + _recipes(plan)


def _verdict(plan: "Plan") -> str:
    codes, need = {finding.code for finding in plan.findings}, f"{size(plan.total)} of {size(plan.gpu_memory_bytes)}"
    if plan.not_modelled:
        verdict = "It should fit" if plan.fits else "Whether it fits is not known"
        return f"{verdict}: {need}, leaving out {some(plan.not_modelled, 9)}, which is not modelled."
    verdict = "does not fit" if not plan.fits else "fits narrowly" if "narrow-fit" in codes else "fits"
    host = f", and {size(plan.host_bytes)} on the host" if "host-memory" in codes else ""
    fewest = f"Fewest frozen layers that fit: {plan.smallest_n}."
    fewest = "No number of frozen layers is enough by itself." if plan.smallest_n is None else fewest
    return f"It {verdict}: {need}{host}. {fewest}"


def _recipes(plan: "Plan") -> list[str]:
    lines = ["", "The best recipes that fit, by the quality that they keep and then by speed:"] if plan.recipes else []
    for rank, recipe in enumerate(plan.recipes, 1):
        lines += [
            f"  {rank}. {recipe.name}",
            f"     {count(recipe.trainable_parameters)} parameters train, in layers {spans(recipe.layers)}",
            f"     {size(recipe.gpu_bytes)} on each GPU, {size(recipe.host_bytes)} on the host, "
            f"{size(recipe.disk_bytes)} of disk",
            *(f"     - {caveat}" for caveat in recipe.caveats),
            f"     {recipe.flags}",
        ]
    lines += [_HOW_TO_PASTE] * bool(plan.recipes)
    if plan.recipes and not plan.recipes[0].whole_layers and len(plan.recipes[0].layers) == plan.depth:
        lines.append("Here LoRA on every layer is the better choice: freezing more would only cost quality.")
    for way in (way for way in plan.alternatives if way.fits and way.host_bytes and not plan.recipes):
        offload = f"As it is, your run would need a slow offload, and {size(way.host_bytes)} on the host:"
        lines += ["", offload, f"     {way.flags}"]
    return lines


def _chart(plan: "Plan") -> list[str]:
    choices = list(plan.by_n)
    shown = {*choices[:: -(-len(choices) // _CHART_ROWS) or 1], *choices[-1:], plan.smallest_n, plan.n}
    scale = _CHART_WIDTH / max(plan.gpu_memory_bytes, *plan.by_n.values(), 1)
    limit = round(plan.gpu_memory_bytes * scale)
    lines = [f"Memory against frozen layers (| is the card's {size(plan.gpu_memory_bytes)}):"]
    for n in (n for n in choices if n in shown):
        bar = ("#" * max(1, round(plan.by_n[n] * scale))).ljust(_CHART_WIDTH)
        marker = "  <- fewest that fit" if n == plan.smallest_n else ""
        lines.append(f"  {n:>4} {bar[:limit]}|{bar[limit:]}{size(plan.by_n[n]):>11}{marker}")
    return lines
