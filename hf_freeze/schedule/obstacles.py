"""What, in a model's structure, rules a schedule out. A reason is a clause for a note."""

from typing import Any

from torch import nn

from ..freezing.selection import Selection
from ..freezing.stack import Stack
from ..models.tree import modules_by_path, text_config
from ..text import some

_ROPE_BY_LENGTH = "the rotary embedding depends on the longest sample in the batch"


def why_impure(model: nn.Module, selection: Selection) -> str | None:
    """Why this model's prefix is no function of one sample's tokens alone."""
    if not selection.n:
        return "the first layer trains" if selection.freezes_input else "no layer is frozen"
    if selection.trainable_upstream:
        return f"{some(selection.trainable_upstream, 1)} trains upstream of the boundary"
    if reason := why_not_a_chain(model, selection.stack):
        return reason
    if "longrope" in _rope_settings(_config_of(model, selection.stack)):
        return _ROPE_BY_LENGTH
    return None


def why_not_a_chain(model: nn.Module, stack: Stack) -> str | None:
    """Why the layers cannot run one at a time, each over several batches."""
    config = _config_of(model, stack)
    if len(stack.layers[0]) > 1:
        return "a layer of this model is several modules"
    if getattr(config, "num_kv_shared_layers", 0):
        return "later layers reuse the keys and values of earlier ones"
    if "dynamic" in _rope_settings(config) or getattr(config, "use_dynamic_ntk", False):
        return _ROPE_BY_LENGTH
    return None


def _config_of(model: nn.Module, stack: Stack) -> Any:
    return text_config(modules_by_path(model)[stack.model_path])


def _rope_settings(config: Any) -> str:
    return str(getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None))
