"""Writing a whole model: its weights and its config."""

from ..checkpoints.files.loader_files import CONFIG
from ..checkpoints.files.shard_writer import Piece, split_by_size
from ..checkpoints.files.tensor_reader import TORCH_NAMES
from ..checkpoints.records.record import Record
from ..findings import Finding, FreezeError
from ..freezing.head import servers_that_tie
from ..models.tree import text_config
from ..text import some
from .choice.bases import cached_commit
from .config import configs
from .destination import Destination
from .files.small_files import write_or_copy
from .trained_model import TrainedModel
from .weights.adapter_model import AdapterModel
from .weights.model_files import main_dtype
from .weights.trained_weights import CheckpointWeights
from .weights.updates import UpdateKeeper
from .weights.whole_model import WholeModel

_MERGES_IN_FP32 = 4  # to see what peft's rounding does


def write_whole(
    model: TrainedModel, destination: Destination, dtype: str | None, keeper: UpdateKeeper, findings: list[Finding]
) -> Record:
    """Write the weights and the config, and return the export's record."""
    weights = model.weights
    if isinstance(weights, CheckpointWeights) and weights.files.is_packed:
        return _write_packed(model, weights, destination, dtype, findings)
    is_in_whole = _is_in_whole(model)
    if model.base:
        layout = model.base.files
    else:
        assert isinstance(weights, CheckpointWeights)
        layout, dtype = weights.files, dtype or _loaded_dtype(weights)
    whole = WholeModel(weights, layout, keeper, dtype, keeps_other_keys=is_in_whole)
    findings += _settle_ties(model, whole)

    written_dtype = main_dtype((piece.dtype, piece.shape) for piece in whole.pieces)
    settings = configs.made_for_serving(_settings(model, is_in_whole), TORCH_NAMES[written_dtype])
    if written_dtype != layout.main_dtype and settings.keys().isdisjoint(("dtype", "torch_dtype")):
        settings["dtype"] = TORCH_NAMES[written_dtype]
    _write_config(settings, model, destination)
    # A slim checkpoint's own shards mean nothing here.
    with destination.writing(whole.pieces) as writer:
        writer.write_model(whole.shards(as_in_layout=model.base is not None))
    if isinstance(weights, AdapterModel) and keeper.rounding == "nearest":
        for name in weights.some_merges(_MERGES_IN_FP32):
            keeper.count_rounding_to_nearest(weights.update(name, "F32"), written_dtype)
    return Record(frozen_keys=whole.unchanged_keys, digests=writer.digests)


def _write_config(settings: configs.Settings, model: TrainedModel, destination: Destination) -> None:
    original = model.base.whole.blueprint if model.base else model.blueprint
    published = original.settings if cached_commit(original.home) else {}
    write_or_copy(destination.files / CONFIG, configs.without_local_paths(settings, published), original.home)


def _is_in_whole(model: TrainedModel) -> bool:
    """Whether the export is of its base's class, with all that a narrower class left out."""
    base = model.base
    if base is None or not base.is_in_whole:
        return False
    is_resized = any(model.weights.shapes.get(name, shape) != shape for name, shape in base.files.shapes.items())
    has_own_head = base.files.skeleton.get_output_embeddings() is not None
    return base.is_same_class or has_own_head or not is_resized  # or the base's head would not fit


def _loaded_dtype(weights: CheckpointWeights) -> str | None:
    """The dtype to which master weights go back if there is no base: the frozen weights', which was the loaded one."""
    frozen = {weights.dtype_of(name) for name in weights.files.group_of if weights.is_frozen(name)}
    return frozen.pop() if len(frozen) == 1 else None


def _settle_ties(model: TrainedModel, whole: WholeModel) -> list[Finding]:
    """Make the trained config say what the export's files do, and tell of a head that is no longer tied."""
    config, findings = model.weights.config, []
    is_tied = any(getattr(part, configs.TIE, False) for part in (config, config.get_text_config(decoder=True)))
    # In an encoder-decoder the setting may also scale the logits, so only a merge that has to changes it.
    is_merge_that_unties = isinstance(model.weights, AdapterModel) and bool(whole.set_apart)
    may_change = is_merge_that_unties or not config.is_encoder_decoder
    if whole.has_ties and may_change and is_tied == bool(whole.set_apart):
        configs.set_tied(config, not whole.set_apart)
    if whole.set_apart:
        findings.append(Finding("untied", "note", f"{some(whole.set_apart)} trained apart, so they are not tied."))
    skeleton = whole.skeleton
    servers = servers_that_tie(skeleton) if skeleton.get_output_embeddings() is not None else None
    if servers and (whole.set_apart or not whole.has_ties):
        kind = text_config(skeleton).model_type
        message = f"Its head is not its embedding, so {servers} will drop the head of this {kind} model, or refuse it."
        findings.append(Finding("head-not-served", "warning", message, "To serve it there, train with the two tied."))
    return findings


def _settings(model: TrainedModel, is_in_whole: bool) -> configs.Settings:
    """The config's settings: the base's with the run's changes, or the run's own where the base has none that fit."""
    base, trained = model.base, model.weights.config
    if base is None or (base.config_path and not is_in_whole):
        changes = configs.changes_between(model.blueprint.build().config, trained)
        return configs.for_older_readers(
            model.blueprint.with_settings(**configs.with_changes(model.blueprint, changes))
        )
    changes = configs.changes_between(base.files.config, trained)
    # The whole model's own setting decides its ties.
    ties = [change for change in changes if base.config_path and change.path == (configs.TIE,)]
    changes = [change._replace(path=(*base.config_path, *change.path)) for change in changes] + ties
    settings = configs.with_changes(base.whole.blueprint, changes)
    if not is_in_whole:
        settings["architectures"] = [model.weights.model_class.__name__]
    if "auto_map" in model.blueprint.settings:
        settings["auto_map"] = model.blueprint.settings["auto_map"] | settings.get("auto_map", {})
    return settings


def _write_packed(
    model: TrainedModel,
    weights: CheckpointWeights,
    destination: Destination,
    dtype: str | None,
    findings: list[Finding],
) -> Record:
    """Write a quantized checkpoint's tensors as they are."""
    files = weights.files
    if dtype:
        raise FreezeError(f"The checkpoint is quantized by {files.quantizer}, so --dtype cannot apply.")
    message = f"The checkpoint is quantized by {files.quantizer}, and is exported as it is."
    findings.append(Finding("quantized-base", "note", message))
    settings = _settings(model, is_in_whole=model.base is not None and model.base.is_same_class)
    of_its_own = ("quantization_config", "dtype", "torch_dtype")
    settings = {key: value for key, value in settings.items() if key not in of_its_own}
    settings |= {key: value for key, value in model.blueprint.settings.items() if key in of_its_own}
    _write_config(configs.made_for_serving(settings, dtype=None), model, destination)
    pieces = [Piece(key, slot.dtype, slot.shape, slot.stored) for key, slot in files.slots.items() if slot.stored]
    with destination.writing(pieces) as writer:
        writer.write_model(split_by_size(pieces))
    return Record(digests=writer.digests)
