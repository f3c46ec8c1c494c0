"""What an export's model card says, gathered from the trained model and the save."""

from pathlib import Path

import transformers

from ..checkpoints.files.loader_files import CONFIG
from ..checkpoints.files.stored_tensors import json_in
from ..models.meta import auto_classes_for
from ..models.tree import vocabulary_size
from .choice.base_choice import BaseChoice
from .choice.choosing import Chosen
from .export_request import Report, Request
from .files.card import Facts
from .files.card_metadata import datasets_named_in, is_data_on_the_hub, licence_of
from .trained_model import TrainedModel
from .weights.movement import part_of


def facts_of(
    model: TrainedModel, chosen: Chosen, base: BaseChoice, request: Request, report: Report, target: Path
) -> Facts:
    """Return the facts of an export whose other files are in `target`."""
    weights = model.weights
    model_class = (json_in(target, CONFIG).get("architectures") or [weights.model_class.__name__])[0]
    auto_classes = [] if hasattr(transformers, model_class) else auto_classes_for(model_class, model.whole_config)
    is_resized = model.base is not None and weights.vocabulary_size != vocabulary_size(model.base.files.skeleton)
    return Facts(
        name=request.out.resolve().name,
        model_class=model_class,
        auto_class=next(iter(auto_classes), None),
        base_id=base.hub_id,
        revision=base.revision,
        is_adapter=request.changes_only,
        vocabulary_size=weights.vocabulary_size if is_resized else None,
        lora=model.adapter_settings,
        trained_parts=list(report.moved) or _parts_not_frozen(model, chosen),
        state=chosen.state,
        limits=report.limits,
        licence=licence_of(model.base.whole.folder, base.hub_id, base.revision) if model.base else {},
        datasets=datasets_named_in(chosen.homes()) or list(filter(is_data_on_the_hub, request.data)),
    )


def _parts_not_frozen(model: TrainedModel, chosen: Chosen) -> list[str]:
    """With no base to compare with, only the record says what trained."""
    if not (chosen.record and chosen.record.frozen):
        return []
    weights = model.weights
    names = [name for name in weights.shapes if weights.has(name) and not weights.is_frozen(name)]
    return list(dict.fromkeys(map(part_of, names)))
