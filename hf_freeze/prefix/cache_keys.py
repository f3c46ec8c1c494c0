"""Keys made of all that the frozen prefix's output depends on."""

import json
from typing import Any

import torch
import xxhash
from torch import nn

from ..engines import ranks
from ..engines.tensors import local_part
from ..freezing.selection import Selection
from ..models.adapters import lora_scalings
from ..models.tree import is_within, modules_by_path, parameters_by_name, plain_name
from ..versions import installed
from .prefix import prefix_paths

_CHUNK = 2**22
_BOOKKEEPING = ("_name_or_path", "architectures", "use_cache", "transformers_version", "dtype", "torch_dtype")


def model_fingerprint(model: nn.Module, selection: Selection, sharded: bool) -> str:
    """All ranks call it. It covers the prefix's weights and buffers, the config, and the code's version."""
    stack, prefix = selection.stack, prefix_paths(selection)
    parent = stack.path.rpartition(".")[0]
    named = [*parameters_by_name(model, aliases=True).items(), *model.named_buffers()]
    # Beside the prefix's own, the buffers of its parent, such as the rotary frequencies.
    shared = {name for name, _ in model.named_buffers() if is_within(name, parent) and not is_within(name, stack.path)}
    tensors = [(n, t) for n, t in named if n in shared or any(is_within(plain_name(n), path) for path in prefix)]
    config = getattr(modules_by_path(model)[stack.model_path], "config", None)
    values: dict[str, Any] = getattr(config, "to_dict", dict)()
    settings = sorted(item for item in values.items() if item[0] not in _BOOKKEEPING)
    attention = getattr(config, "_attn_implementation", None)
    layout = [(plain_name(name), tensor.dtype) for name, tensor in tensors]
    described = [settings, attention, selection.n, installed("transformers"), lora_scalings(model), layout]
    digest = xxhash.xxh3_128(json.dumps(described, default=str).encode())
    for chunk in (chunk for _, tensor in tensors for chunk in local_part(tensor).split(_CHUNK) if chunk.numel()):
        digest.update(chunk.cpu().contiguous().view(torch.uint8).numpy())
    return xxhash.xxh3_128_hexdigest(b"".join(ranks.gather(digest.digest()) if sharded else [digest.digest()]))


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
