"""The short account of a freeze that the user reads."""

from collections.abc import Callable, Iterator

from torch import nn

from ..config.dialect import python_or_setting
from ..engines.tensors import full_numel, full_shape
from ..findings import Finding
from ..models.adapters import has_adapters
from ..models.tree import is_within, parameters_by_name, pretrained_models
from ..text import count, size, some, spans
from .selection import Selection
from .spacing import single_kind_advice, spacing_advice
from .statistics import frozen_with_statistics

CROSSING_COST = "Those layers keep their activations and cost a backward pass; they save gradients and optimizer state."
StateBytes = Callable[[nn.Parameter], int]  # what training one element of this weight would take


def _gradient_and_two_moments(weight: nn.Parameter) -> int:
    return 3 * weight.element_size()


def describe(model: nn.Module, selection: Selection, state_bytes: StateBytes = _gradient_and_two_moments) -> str:
    """What froze and what trains, in two lines, and a line for each thing that the user should know besides."""
    lines = [_what_froze(model, selection), _what_trains(model, selection, state_bytes), *_remarks(model, selection)]
    return "\n  ".join(lines)


def no_layer_trains(model: nn.Module, selection: Selection) -> list[Finding]:
    """Return a warning if every layer seems frozen by mistake, as by a count copied from a deeper model."""
    if selection.trainable_layers or selection.trainable_upstream or selection.request.keep:
        return []
    weights = parameters_by_name(model)
    only_vectors_train = all(len(full_shape(weights[name])) < 2 for name in selection.trainable if name in weights)
    has_lm_head = any(inner.get_output_embeddings() is not None for inner in pretrained_models(model).values())
    is_by_count = isinstance(selection.request.n, int)
    # Training a head alone is taken as meant if it is a classifier's, or if the user gave the share 1.0.
    seems_a_mistake = only_vectors_train or (has_lm_head and is_by_count)
    if not seems_a_mistake:
        return []
    message = f"All {selection.stack.depth} layers are frozen, so only {some(selection.trainable)} can learn."
    fix = "Freeze fewer: -4 leaves the last four to train. If you mean to train a head alone, give 1.0."
    return [Finding("no-layer-trains", "warning", message, fix)]


def _what_froze(model: nn.Module, selection: Selection) -> str:
    """Return the report's line on the frozen layers, and the frozen modules before them, such as embeddings."""
    line = f"froze {_frozen_layers(selection)}"
    # Under LoRA the embeddings were frozen already.
    if selection.frozen_feeders and (selection.freezes_input or not has_adapters(model)):
        line += f", and what feeds them: {some(selection.frozen_feeders, 6)}"
    return line


def _frozen_layers(selection: Selection) -> str:
    """Such as "layers 0-15 of 32 in model.layers (the input side)"."""
    place = f"of {selection.stack.depth} in {selection.stack.path}"
    between, spacing = _frozen_between(selection), f"train_every={selection.train_every}"
    if not selection.n:
        return f"{between} layers {place} ({spacing})" if between else f"no layers {place}"
    first = f"{_layer_or_layers(selection.n)} {spans(range(selection.n))} {place} (the input side)"
    if between:
        return f"{first}, and {between} more ({spacing})"
    if selection.train_every > 1:
        return f"{first}; {spacing} leaves one"
    return first


def _what_trains(model: nn.Module, selection: Selection, state_bytes: StateBytes) -> str:
    share = selection.frozen_parameters / selection.total_parameters
    line = (
        f"trainable layers: {spans(selection.trainable_layers) or 'none'}; parameters: "
        f"{count(selection.trainable_parameters)} trainable, {count(selection.frozen_parameters)} frozen ({share:.1%})"
    )
    if has_adapters(model):
        return line  # its base weights never had any state
    weights, saved = parameters_by_name(model), 0
    for name in selection.frozen:
        if name in weights and weights[name].is_floating_point():
            saved += full_numel(weights[name]) * state_bytes(weights[name])
    return f"{line}, which saves {size(saved)} of gradients and Adam state"


def _remarks(model: nn.Module, selection: Selection) -> Iterator[str]:
    """Yield the report's optional lines: what else is frozen or kept, what backward crosses, and advice."""
    # Under LoRA the head cannot be untied.
    if selection.tied and not has_adapters(model):
        untie = python_or_setting("untie_head=True", freeze_untie_head=True)
        yield f"frozen, as it is tied to the embeddings: {some(selection.tied)} ({untie} lets it train)"
    if selection.request.also:
        yield f"also: {some(selection.request.also, 6)}"
    if selection.request.keep:
        yield f"keep: {some(selection.request.keep, 6)}"
    if held := frozen_with_statistics(model, selection):
        yield f"frozen too: the running statistics of {len(held)} norms ({some(held, 2)})"
    if selection.trainable_upstream and selection.n:
        yield _crossing_to_upstream(selection)

    between = _frozen_between(selection)  # layers that train_every freezes between the trainable ones
    if between:
        yield f"backward crosses {between} frozen {_layer_or_layers(between)} between those that train. {CROSSING_COST}"
        advice = single_kind_advice(model, selection)  # the spacing may skip every layer of some type
    else:
        advice = spacing_advice(model, selection)  # spacing the trainable layers may learn better
    if advice:
        yield advice


def _frozen_between(selection: Selection) -> int:
    """How many layers the spacing freezes after the first N."""
    return selection.stack.depth - selection.n - len(selection.spaced)


def _layer_or_layers(number: int) -> str:
    return "layers" if number > 1 else "layer"


def _crossing_to_upstream(selection: Selection) -> str:
    """The line that says which frozen layers backward crosses for a trainable weight before or among them."""

    def layer_of(name: str) -> int:
        for index, paths in enumerate(selection.stack.layers):
            if any(is_within(name, path) for path in paths):
                return index
        return 0  # it feeds the first

    first = min(map(layer_of, selection.trainable_upstream))
    crossed, target = spans(range(first, selection.n)), some(selection.trainable_upstream, 2)
    return f"backward crosses layers {crossed} to reach {target}. {CROSSING_COST}"
