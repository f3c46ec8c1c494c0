"""Writing only what trained, as a peft adapter."""

import json
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..checkpoints.files.folder_survey import saved_tensors
from ..checkpoints.files.shard_writer import Piece
from ..checkpoints.files.tensor_reader import FLOATS
from ..checkpoints.records.record import Record, Run
from ..findings import Finding
from ..models.adapters import ADAPTER_CONFIG, ADAPTER_FILES, name_after_merge, settings_as_json
from .changes import changes_of, refuse_what_no_adapter_carries
from .choice import bases, local_bases
from .choice.base_choice import BaseChoice
from .config import configs
from .destination import Destination
from .files.card import is_causal
from .files.small_files import write_json
from .trained_model import TrainedModel
from .weights.adapter_model import AdapterModel
from .weights.trained_weights import CheckpointWeights
from .weights.updates import Update, UpdateKeeper
from .weights.values import InFile


def write_shared(
    model: TrainedModel,
    folder: Path,
    base: BaseChoice,
    destination: Destination,
    dtype: str | None,
    keeper: UpdateKeeper,
) -> Record:
    """Write the adapter and its config, and return the export's record. `folder` has the save's weights."""
    weights = model.weights
    assert model.base is not None
    refuse_what_no_adapter_carries(weights, model.base)
    if isinstance(weights, CheckpointWeights):
        changes = changes_of(weights, model.base.files, dtype, keeper)
        task = "CAUSAL_LM" if is_causal(weights.model_class.__name__) else None
        pieces, settings = changes.pieces, settings_as_json(changes.config) | {"task_type": task}
        of_base: dict[str, Any] = {"samples": bases.samples_of(model.base.files, changes.unchanged)}
    else:
        assert isinstance(weights, AdapterModel)
        pieces, settings = _pieces_of_adapter(weights, folder, dtype, keeper), model.adapter_settings
        of_base = {key: base.recorded.get(key) for key in ("samples", "is_quantized")}
    with destination.writing(pieces) as writer:
        writer.write({ADAPTER_FILES[0]: pieces})
    where = {"base_model_name_or_path": base.hub_id, "revision": base.revision}
    if not weights.model_class.__module__.startswith("transformers."):
        where["auto_mapping"] = None  # it names a script's module, or the folder of the base's own code
    write_json(destination.files / ADAPTER_CONFIG, settings | where)
    record = Record(digests=writer.digests, base=of_base | {"name": base.hub_id, "revision": base.revision})
    if base.hub_id is None:
        local_bases.remember(record, model.base.whole.folder)
    return record


def _pieces_of_adapter(adapter: AdapterModel, folder: Path, dtype: str | None, keeper: UpdateKeeper) -> list[Piece]:
    """An adapter holds only changes already, so it is written as it is. Its merges are made just to measure them."""
    for name in adapter.changed:
        for _ in keeper.blocks(name, adapter.update(name, "F32"), "F32", seed=name):
            pass
    pieces = []
    for key, stored in saved_tensors(folder, adapter=True).items():
        if not dtype or stored.dtype not in FLOATS:
            pieces.append(Piece(key, stored.dtype, stored.shape, stored))
        elif name_after_merge(key) in adapter.shapes:  # a weight that is saved whole
            name, update = name_after_merge(key), Update(InFile(stored), None)
            pieces.append(Piece(key, dtype, stored.shape, partial(keeper.blocks, name, update, dtype, seed="")))
        else:
            pieces.append(Piece(key, dtype, stored.shape, stored))
    return pieces


def run_for_sharing(run: Run, model: TrainedModel) -> Run:
    """Return what a later merge needs of a run's record, which is nothing of its folder."""
    assert model.base is not None
    config = model.weights.config
    if isinstance(model.weights, CheckpointWeights):  # the adapter goes on the base as that is tied
        configs.set_tied(config, bool(getattr(model.base.files.config, configs.TIE, False)))
    settings = configs.made_for_serving(json.loads(config.to_json_string()), dtype=None)
    settings = configs.without_local_paths(settings, published={})
    return replace(run, earlier=[], found_files=[], best="", config=settings, adapters={"default": {}})


def class_to_load_on(model: TrainedModel) -> list[Finding]:
    """Warn if the adapter's keys are those of a narrower class than its base's config names."""
    if model.base is None or model.base.is_same_class:
        return []
    named, trained = type(model.base.whole.skeleton).__name__, model.weights.model_class.__name__
    message = (
        f"It works on the class {trained}, and does nothing on {named}, which its base's config names and vLLM loads."
    )
    return [Finding("other-class", "warning", message, "To serve it, merge it: export it without --changes_only.")]
