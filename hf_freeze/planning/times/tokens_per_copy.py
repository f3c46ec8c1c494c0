"""How much computing hides the time that a streamed layer's copy to the GPU takes."""

from collections.abc import Callable, Iterable

from torch import nn

from ...models.tree import text_config
from ...storage.choose_storage import LoadedWeights
from ...storage.storage_plan import StreamPlan

# Measured on an H100: 550 TFLOPS in a layer, and 51 GB/s from pinned memory. A run measures its own.
FLOPS_PER_LINK_BYTE = 11_000


def tokens_to_hide_copy(
    model: nn.Module,
    loaded: LoadedWeights,
    experts: set[str],
    stream: StreamPlan,
    stored_bytes: Callable[[Iterable[str]], int],
) -> int:
    """Return the tokens whose forward pass through a streamed layer takes as long as its copy. 0 if none streams."""
    if not stream.in_transit:
        return 0
    # A copy moves every expert, and a token computes with a few.
    expert_share = share_of_experts_per_token(model)
    copied_bytes = 0
    active_elements = 0.0
    for part in (*stream.parts, *stream.trained):
        if part.layer is None:
            continue
        copied_bytes += stored_bytes(part.names)
        for name in part.names:
            elements = loaded.sizes[name]
            active_elements += elements * expert_share if name in experts else elements
    flops_per_token = 2 * active_elements
    return round(FLOPS_PER_LINK_BYTE * copied_bytes / flops_per_token)


def share_of_experts_per_token(model: nn.Module) -> float:
    """Return the share of a layer's experts that one token goes to. 1 if the config does not say."""
    config = text_config(model)
    chosen = getattr(config, "num_experts_per_tok", None)
    experts = None
    for key in ("num_local_experts", "num_experts", "n_routed_experts"):
        experts = getattr(config, key, None)
        if experts:
            break
    if experts and isinstance(experts, int) and isinstance(chosen, int):
        return chosen / experts
    return 1
