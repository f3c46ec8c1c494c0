"""The short account of a freeze that the user reads."""

from collections.abc import Callable

from torch import nn

from ..engines.tensors import full_numel, full_shape
from ..findings import Finding
from ..models.adapters import has_adapters
from ..models.tree import is_within, modules_by_path, parameters_by_name, pretrained_models
from ..text import count, size, some, spans
from .selection import Selection
from .spacing import one_kind_only, pointer_to_spacing


def describe(model: nn.Module, selection: Selection, state_bytes: Callable[[nn.Parameter], int] | None = None) -> str:
    """`state_bytes` is what an element costs to train; by default, a gradient and two moments in its own dtype."""
    stack = selection.stack
    share = selection.frozen_parameters / selection.total_parameters
    weights = [weight for weight in map(parameters_by_name(model).get, selection.frozen) if weight is not None]
    cost = state_bytes or (lambda weight: 3 * weight.element_size())
    saved = sum(full_numel(weight) * cost(weight) for weight in weights if weight.is_floating_point())
    lines = [
        _headline(selection),
        f"trainable layers: {spans(set(range(stack.depth)) - set(selection.frozen_layers)) or 'none'}",
    ]
    is_adapted = has_adapters(model)  # its base was frozen already, and its head cannot be untied
    if selection.frozen_feeders and (selection.freezes_input or not is_adapted):
        lines.append(f"frozen, as they feed the layers: {some(selection.frozen_feeders, 6)}")
    if selection.tied and not is_adapted:
        lines.append(f"frozen, as it is tied to the embeddings: {some(selection.tied)} (untie_head=True lets it train)")
    for option, patterns in (("also", selection.request.also), ("keep", selection.request.keep)):
        if patterns:
            lines.append(f"{option}: {some(patterns, 6)}")
    lines += [
        f"parameters: {count(selection.frozen_parameters)} frozen ({share:.1%}), "
        f"{count(selection.trainable_parameters)} trainable, {count(selection.total_parameters)} in all",
    ]
    if not is_adapted:
        lines.append(f"saved: {size(saved)} of gradients and Adam state, against training every weight")
    if drifting := _drifting_statistics(model, selection):
        lines.append(
            f"not frozen: the running statistics of {len(drifting)} batch norms ({some(drifting, 2)}), which go on "
            "changing; to hold them, call .eval() on those modules in a forward pre-hook"
        )
    if selection.trainable_upstream and selection.n:
        lines.append(_crossing(selection))
    if between := _between(selection):
        lines += [
            f"backward crosses {between} frozen layer{'s' * (between > 1)} between those that train. {CROSSING_COST}"
        ]
    advice = one_kind_only(model, selection) if between else pointer_to_spacing(model, selection)
    return "\n  ".join([*lines, advice] if advice else lines)


def no_layer_trains(model: nn.Module, selection: Selection) -> list[Finding]:
    """A count that was copied from a deeper model. To train a head alone, people give 1.0 or a classifier."""
    depth, weights = selection.stack.depth, parameters_by_name(model)
    if len(selection.frozen_layers) < depth or selection.trainable_upstream or selection.request.keep:
        return []
    only_norms = all(len(full_shape(weights[name])) < 2 for name in selection.trainable if name in weights)
    has_lm_head = any(inner.get_output_embeddings() is not None for inner in pretrained_models(model).values())
    if not (only_norms or (has_lm_head and isinstance(selection.request.n, int))):
        return []
    message = f"All {depth} layers are frozen, so only {some(selection.trainable)} can learn."
    fix = "Freeze fewer: -4 leaves the last four to train. If you mean to train a head alone, give 1.0."
    return [Finding("no-layer-trains", "warning", message, fix)]


def _between(selection: Selection) -> int:
    return selection.stack.depth - selection.n - len(selection.spaced)


def _headline(selection: Selection) -> str:
    place, between = f"of {selection.stack.depth} in {selection.stack.path}", _between(selection)
    spacing = f"(train_every={selection.train_every})"
    if not selection.n:
        return f"froze {between} layers {place} {spacing}" if between else f"froze no layers {place}"
    first = f"froze {'layers' if selection.n > 1 else 'layer'} {spans(range(selection.n))} {place} (the input side)"
    if between:
        return f"{first}, and {between} more {spacing}"
    return f"{first}; train_every={selection.train_every} leaves one" if selection.train_every > 1 else first


def _drifting_statistics(model: nn.Module, selection: Selection) -> list[str]:
    layers = (paths for index, paths in enumerate(selection.stack.layers) if index not in selection.spaced)
    homes = [*selection.stack.feeders, *(path for paths in layers for path in paths)]
    tracking = (
        path for path, module in modules_by_path(model).items() if getattr(module, "track_running_stats", False)
    )
    frozen = set(selection.requested)
    return [
        path
        for path in tracking
        if f"{path}.weight" in frozen or (selection.freezes_input and any(is_within(path, h) for h in homes))
    ]


def _crossing(selection: Selection) -> str:
    def entry(name: str) -> int:
        homes = (i for i, paths in enumerate(selection.stack.layers) if any(is_within(name, p) for p in paths))
        return next(homes, 0)

    first = min(map(entry, selection.trainable_upstream))
    crossed, target = spans(range(first, selection.n)), some(selection.trainable_upstream, 2)
    return f"backward crosses layers {crossed} to reach {target}. {CROSSING_COST}"


CROSSING_COST = (
    "Those layers keep their activations and cost a backward pass (and a second forward pass under gradient "
    "checkpointing); only their gradients and optimizer state are saved."
)
