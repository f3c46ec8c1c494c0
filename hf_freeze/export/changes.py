"""What trained in a whole checkpoint, as a peft adapter: its `modules_to_save` hold the changed modules exactly."""

import re
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..checkpoints.files.shard_writer import Piece
from ..checkpoints.files.tensor_reader import FLOATS
from ..findings import FreezeError
from ..models.adapters import base_model_name, with_adapters
from ..models.meta import on_meta, without_upstream_logs
from ..models.tree import ancestor_paths, is_within, modules_by_path, vocabulary_size
from ..text import holds_local_path, some
from ..versions import require_extra
from .config.configs import changes_between
from .trained_base import TrainedBase
from .weights.comparing import is_unchanged
from .weights.model_files import ModelFiles
from .weights.trained_weights import CheckpointWeights, TrainedWeights
from .weights.updates import UpdateKeeper

if TYPE_CHECKING:
    from peft import LoraConfig

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)  # peft cannot wrap these
# Settings that do not bear on the logits. An adapter carries a new size of vocabulary, and an untied head.
_HARMLESS_SETTING = re.compile(
    r".*(dropout|pdrop|layerdrop|_coef|_version).*|vocab_size|tie_word_embeddings|id2label|label2id|problem_type"
)
_TOKENS_THAT_ONLY_GENERATION_READS: tuple[str, ...] = ("bos_token_id", "eos_token_id", "pad_token_id")
_WITHOUT_CHANGES_ONLY = "Export it without --changes_only."


class Changes(NamedTuple):
    """An adapter to write."""

    pieces: list[Piece]
    config: "LoraConfig"
    unchanged: list[str]  # the names of the base's weights that it leaves alone


def refuse_what_no_adapter_carries(trained: TrainedWeights, base: TrainedBase) -> None:
    """Raise unless the trained model is its base's class, or a part of that, with a config that computes the same."""
    if not base.is_in_whole:
        raise FreezeError(
            f"The model trained as a {trained.model_class.__name__}, and its base is not one. {_WITHOUT_CHANGES_ONLY}"
        )
    harmless = _TOKENS_THAT_ONLY_GENERATION_READS if trained.model_class.can_generate() else ()
    if trained.config.is_encoder_decoder:  # its decoder's inputs are padded by the config's token
        harmless = tuple(name for name in harmless if name != "pad_token_id")
    changes = changes_between(base.files.config, trained.config)
    names = [change.path[-1] for change in changes if not holds_local_path(str(change.after))]
    names = [name for name in names if not _HARMLESS_SETTING.fullmatch(name) and name not in harmless]
    if names:
        raise FreezeError(
            f"The model trained with another {some(names)} than its base's config has, which an adapter cannot carry. "
            f"{_WITHOUT_CHANGES_ONLY}"
        )


def changes_of(trained: CheckpointWeights, base: ModelFiles, dtype: str | None, keeper: UpdateKeeper) -> Changes:
    """Compare every weight with the base's, and return the adapter that carries those that differ."""
    require_extra("peft", "--changes_only")
    from peft import LoraConfig, get_peft_model_state_dict

    tuned = trained.files
    if tuned.is_packed:
        raise FreezeError(f"The checkpoint is quantized. {_WITHOUT_CHANGES_ONLY}")
    new = [name for name in tuned.group_of if name not in base.group_of]
    if new:
        raise FreezeError(f"The base has no {some(new)}. {_WITHOUT_CHANGES_ONLY}")
    changed = [name for name in tuned.group_of if not is_unchanged(tuned, base, name)]
    if not changed:
        raise FreezeError(f"Every weight equals that of {base.folder}, so there are no changes to export.")

    skeleton = base.new_skeleton(base.blueprint)
    # Buffers that only follow the vocabulary's size come back when the base is resized.
    carried = [name for name in changed if "." in name or name in dict(skeleton.named_parameters())]
    if any(tuned.values(name).whole("F32").any() for name in changed if name not in carried):
        carried = changed
    modules = _modules_to_save(skeleton, carried)
    config = LoraConfig(r=1, lora_alpha=1, modules_to_save=modules, **_idle_target(skeleton, modules))
    rows = vocabulary_size(tuned.skeleton)
    is_resized = rows != vocabulary_size(skeleton)
    with on_meta(), without_upstream_logs():
        if is_resized:
            skeleton.resize_token_embeddings(rows, mean_resizing=False)
        model = with_adapters(skeleton, {"default": config}, wrapped=True)
        outlines = get_peft_model_state_dict(model, save_embedding_layers=False)

    pieces = [_piece(key, tuple(outline.shape), trained, base, dtype, keeper) for key, outline in outlines.items()]
    config.inference_mode = True
    return Changes(pieces, config, [name for name in base.names if name not in changed])


def _modules_to_save(skeleton: nn.Module, changed: list[str]) -> list[str]:
    """Return the paths of the smallest modules that hold the changed weights, and of none that is inside another."""
    modules = dict(skeleton.named_modules(remove_duplicate=False))
    owners = set()
    for name in changed:
        owner = name.rpartition(".")[0]
        while isinstance(modules[owner], _CONTAINERS):
            owner = owner.rpartition(".")[0]
        if not owner:
            raise FreezeError(f"{name} is in no module that peft could carry. {_WITHOUT_CHANGES_ONLY}")
        owners.add(owner)
    return [path for path in modules if path in owners and owners.isdisjoint(set(ancestor_paths(path)) - {path})]


def _idle_target(skeleton: nn.Module, saved: list[str]) -> dict[str, object]:
    """Return the settings for LoRA on one unchanged layer. It will be all zeros, but peft demands one."""
    head = skeleton.get_output_embeddings()
    for path, module in modules_by_path(skeleton).items():
        is_plain = type(module) in (nn.Linear, Conv1D) and module is not head
        if is_plain and not any(is_within(path, home) for home in saved):
            return {"target_modules": [path], "fan_in_fan_out": isinstance(module, Conv1D)}
    raise FreezeError(f"Every layer has changed, so an adapter would be the whole model. {_WITHOUT_CHANGES_ONLY}")


def _piece(
    key: str,
    shape: tuple[int, ...],
    trained: CheckpointWeights,
    base: ModelFiles,
    dtype: str | None,
    keeper: UpdateKeeper,
) -> Piece:
    """Return one of the adapter's tensors. It keeps the checkpoint's dtype, so that nothing is rounded."""
    if ".lora_" in key:
        start = torch.ones if ".lora_A." in key else torch.zeros
        return Piece(key, "F32", shape, lambda: [start(shape)])
    name = base_model_name(key)
    own_dtype = trained.dtype_of(name) or base.dtype_of(name)
    written = dtype if dtype and own_dtype in FLOATS else own_dtype
    seed = trained.first_name[name]
    return Piece(key, written, shape, lambda: keeper.blocks(name, trained.update(name, written), written, seed))
