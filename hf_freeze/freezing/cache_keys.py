"""What the frozen prefix's output depends on, and the cases in which a key could not capture it."""

import json
from collections.abc import Iterable
from typing import Any

import torch
import xxhash
from torch import nn

from ..engines import ranks
from ..engines.tensors import local_part
from ..models.tree import is_within, modules_by_path, parameters_by_name, plain_name, tensors_in, text_config
from ..text import some
from ..versions import installed
from .selection import Selection

_CHUNK = 2**22
_EXTRA_OUTPUTS = ("output_router_logits", "output_hidden_states", "output_attentions")
_KEYED_INPUTS = ("input_ids", "attention_mask", "position_ids")
# Inputs that the layers never read.
_LOSS_INPUTS = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep")
_BOOKKEEPING = ("_name_or_path", "architectures", "use_cache", "transformers_version", "dtype", "torch_dtype")


def why_not_cacheable(model: nn.Module, selection: Selection) -> str | None:
    config = text_config(modules_by_path(model)[selection.stack.model_path])
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
    if not selection.n:
        return "no layer is frozen"
    if selection.trainable_upstream:
        return f"{some(selection.trainable_upstream, 1)} trains upstream of the boundary"
    if len(selection.stack.layers[0]) > 1:
        return "a layer of this model is several modules"
    if getattr(config, "num_kv_shared_layers", 0):
        return "later layers reuse the keys and values of earlier ones"
    if any(kind in str(rope) for kind in ("dynamic", "longrope")) or getattr(config, "use_dynamic_ntk", False):
        return "the rotary embedding depends on the longest sample in the batch"
    return None


def why_not_this_call(inputs: dict[str, Any], config: Any) -> str | None:
    for name in _EXTRA_OUTPUTS:
        if inputs.get(name) or (inputs.get(name) is None and getattr(config, name, False)):
            return f"{name} needs more from the frozen layers than their last hidden state"
    ids = inputs.get("input_ids")
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
        return "the decoder is given embeddings (images, a soft prompt) and not only token ids"
    for name, value in inputs.items():
        if name in _KEYED_INPUTS and value is not None and (value.ndim != 2 or value.shape[1] != ids.shape[1]):
            return f"{name} is not one value a token"
        if name not in _KEYED_INPUTS + _LOSS_INPUTS and (any(True for _ in tensors_in(value)) or _is_cache(value)):
            return f"the decoder also takes {name}"
    return "a key-value cache is asked for" if inputs.get("use_cache") and not torch.is_grad_enabled() else None


def _is_cache(value: Any) -> bool:
    return hasattr(value, "get_seq_length") or hasattr(value, "conv_states")


def prefix_paths(selection: Selection) -> list[str]:
    return [*selection.stack.feeders, *(path for paths in selection.stack.layers[: selection.n] for path in paths)]


def model_fingerprint(model: nn.Module, selection: Selection, sharded: bool) -> str:
    """All ranks call it. It covers the prefix's weights and buffers, the config, and the code's version."""
    stack, prefix = selection.stack, prefix_paths(selection)
    parent = stack.path.rpartition(".")[0]
    tensors = [(n, w) for n, w in parameters_by_name(model, aliases=True).items() if _under(n, prefix)]
    for name, buffer in model.named_buffers():
        if _under(plain_name(name), prefix) or (is_within(name, parent) and not is_within(name, stack.path)):
            tensors.append((name, buffer))
    config = getattr(modules_by_path(model)[stack.model_path], "config", None)
    values: dict[str, Any] = getattr(config, "to_dict", dict)()
    settings = sorted(item for item in values.items() if item[0] not in _BOOKKEEPING)
    attention = getattr(config, "_attn_implementation", None)
    scalings = [_scaling(module) for module in model.modules() if _scaling(module)]
    layout = [(plain_name(name), tensor.dtype) for name, tensor in tensors]
    described = [settings, attention, selection.n, installed("transformers"), scalings, layout]
    digest = xxhash.xxh3_128(json.dumps(described, default=str).encode())
    for chunk in (chunk for _, tensor in tensors for chunk in local_part(tensor).split(_CHUNK) if chunk.numel()):
        digest.update(chunk.cpu().contiguous().view(torch.uint8).numpy())
    return xxhash.xxh3_128_hexdigest(b"".join(ranks.gather(digest.digest()) if sharded else [digest.digest()]))


def _under(name: str, paths: Iterable[str]) -> bool:
    return any(is_within(name, path) for path in paths)


def _scaling(module: nn.Module) -> Any:
    """LoRA keeps its alpha outside the weights."""
    return vars(module).get("scaling") if isinstance(vars(module).get("scaling"), dict) else None


def sample_keys(context: str, inputs: dict[str, Any], labels: Any, generates: bool) -> list[tuple[str, int]]:
    """Each sample's key, and its length without the trailing padding that nothing reads."""
    ids = inputs["input_ids"]
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    if mask is None:
        # Positions with no mask may be packed samples, which do not attend to each other.
        mask = torch.full_like(ids, 1 if positions is None else 2)
    positions = torch.arange(ids.shape[1], device=ids.device) if positions is None else positions
    if isinstance(labels, torch.Tensor) and labels.shape == ids.shape and not labels.is_floating_point():
        read = (mask != 0) | (labels.to(ids.device) != -100)
    elif labels is None and generates:
        read = mask != 0
    else:
        read = torch.ones_like(ids)  # A head that pools, or picks a span, may look at padding.
    rows = torch.stack([ids.long(), mask.long().expand_as(ids), positions.long().expand_as(ids)], -1).cpu().numpy()
    lengths = (read * torch.arange(1, ids.shape[1] + 1, device=ids.device)).amax(1).clamp(min=1).tolist()
    return [
        (xxhash.xxh3_128_hexdigest(context.encode() + row[:length].tobytes()), length)
        for row, length in zip(rows, lengths, strict=True)
    ]
