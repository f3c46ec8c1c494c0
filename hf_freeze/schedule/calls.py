"""One call of the decoder: whether the layers' output is known to be all that it needs, and what that depends on."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import torch
import xxhash
from torch import nn

from ..data.token_inputs import BATCH_INPUTS, BOUNDARY_INPUTS, TOKEN_INPUTS
from ..models.meta import attention_of
from ..models.tree import is_kv_cache
from .layer_chain import UnsafeCall
from .layer_state import SCALARS, LayerState, plain_settings

# These have no bearing on the layers' output.
_IDLE_INPUTS = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "return_dict", "use_cache")
ROUTER_LOGITS_FLAG = "output_router_logits"
_INNER_OUTPUTS = ("output_hidden_states", "output_attentions")
Inputs = dict[str, Any]


class Reads(Enum):
    """How much of the model's output its caller may look at."""

    LABELLED_POSITIONS = auto()
    ALL_POSITIONS = auto()
    ANYTHING = auto()


@dataclass(frozen=True)
class DecoderCall:
    """A call of the decoder that may be given the layers' output from elsewhere."""

    inputs: Inputs  # without those that are None
    context: str  # all that the layers' output depends on, but for the tokens and the weights
    sample_starts: list[list[int]] | None  # for each row, where its samples begin; None unless some row is packed

    @property
    def ids(self) -> torch.Tensor:
        return self.inputs["input_ids"]

    @property
    def packing_context(self) -> tuple[str, bool]:
        """What decides whether packed samples are kept apart. Flash attention does it only in a batch of one row."""
        return self.context, len(self.ids) > 1

    @cached_property
    def key(self) -> str:
        """A digest that is the same only for calls whose layers give the same bits."""
        digest = xxhash.xxh3_128(self.context.encode())
        for name in BATCH_INPUTS:
            if name in self.inputs:
                value = torch.as_tensor(self.inputs[name]).cpu()
                digest.update(f"{name} {value.shape} {value.dtype}".encode())
                digest.update(value.numpy().tobytes())
        return digest.hexdigest()

    def is_made_from(self, batch: Mapping[str, Any]) -> bool:
        """Whether the decoder was given this batch's tensors unchanged. Only then can other batches' be foreseen."""
        foreseen = self.with_tokens_of(batch)
        return foreseen is not None and foreseen.key == self.key

    def with_tokens_of(self, batch: Mapping[str, Any]) -> "DecoderCall | None":
        """The call that another batch will lead to, if the decoder gets its tensors as they are. They are not moved.

        None if the batch does not have the inputs that this call has.
        """
        inputs = {name: value for name, value in self.inputs.items() if type(value) in SCALARS}
        try:
            inputs |= {name: batch[name] for name in BATCH_INPUTS if name in self.inputs}
            _check_one_value_a_token(inputs)
            return DecoderCall(inputs, self.context, _sample_starts(inputs))
        except (KeyError, IndexError, TypeError, AttributeError, UnsafeCall):
            return None


def parse_call(
    inputs: Inputs,
    decoder: nn.Module,
    state: LayerState,
    reads: Reads,
    weight_changes: int = 0,
    for_sweep: bool = False,
) -> DecoderCall:
    """Check that a decoder call may skip some layers, and work out its context. Raises UnsafeCall if it may not.

    The context is text that names all that the layers' output depends on, besides the tokens and the weights.
    `weight_changes` counts how often the weights have been seen to change. A sweep supplies router logits too, and
    is made only where no loss can read inside the layers.
    """
    inputs = {name: value for name, value in inputs.items() if value is not None}
    config = getattr(decoder, "config", decoder)
    options = {name: value for name, value in inputs.items() if name not in BATCH_INPUTS + _IDLE_INPUTS}
    refused_outputs = _INNER_OUTPUTS if for_sweep else (ROUTER_LOGITS_FLAG, *_INNER_OUTPUTS)
    for name in refused_outputs:
        if asks_for(name, inputs, decoder):
            raise UnsafeCall(f"{name} needs more from the frozen layers than their last hidden state")
    _check_inputs(inputs, options)
    state.check_hooks()

    is_checkpointed = decoder.training and getattr(decoder, "gradient_checkpointing", False)
    fills_kv_cache = bool(inputs.get("use_cache", getattr(config, "use_cache", False))) and not is_checkpointed
    is_own_loss = reads is Reads.ANYTHING and not for_sweep
    if is_own_loss and fills_kv_cache:
        raise UnsafeCall("a loss of your own may reuse past_key_values (if it does not, set config.use_cache = False)")
    if is_own_loss and state.users_hooks:
        raise UnsafeCall("a loss of your own may read what a hook sees in the frozen layers")

    device = inputs["input_ids"].device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    boundaries = sorted(name for name in BOUNDARY_INPUTS if name in inputs)
    of_call = [autocast, fills_kv_cache, boundaries, options, attention_of(config), plain_settings(config)]
    # The cache's keys are made from this text, so a change to its form makes users' entries miss.
    context = f"[{', '.join(map(repr, of_call))}, {state.description}] {state.adapters} {weight_changes}"
    return DecoderCall(inputs, context, _sample_starts(inputs))


def asks_for(flag: str, inputs: Inputs, decoder: nn.Module) -> bool:
    """Whether the call, or else the decoder's config, sets a flag such as output_hidden_states."""
    return bool(inputs.get(flag, getattr(getattr(decoder, "config", decoder), flag, False)))


def _check_inputs(inputs: Inputs, options: Inputs) -> None:
    """Raise UnsafeCall unless the decoder is given only tokens and plain options."""
    ids = inputs.get("input_ids")
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
        raise UnsafeCall("the decoder is given embeddings (images, a soft prompt) and not only token ids")
    for name, value in options.items():
        if type(value) not in SCALARS:
            raise UnsafeCall(f"the decoder also takes {'a key-value cache' if is_kv_cache(value) else name}")
    _check_one_value_a_token(inputs)


def _check_one_value_a_token(inputs: Inputs) -> None:
    """Raise UnsafeCall unless the ids, the mask and the positions are integer matrices of one width."""
    for name in TOKEN_INPUTS:
        if name not in inputs:
            continue
        value = inputs[name]
        is_matrix = isinstance(value, torch.Tensor) and value.ndim == 2
        if not is_matrix or value.is_floating_point() or value.shape[1] != inputs["input_ids"].shape[1]:
            raise UnsafeCall(f"{name} is not one value a token")


def _sample_starts(inputs: Inputs) -> list[list[int]] | None:
    """For each row, the columns at which its samples begin. None unless some row has more than one."""
    starts = _starts_from_positions(inputs)
    _check_boundaries_agree(inputs, starts or [])
    is_packed = starts is not None and any(len(row) > 1 for row in starts)
    return starts if is_packed else None


def _starts_from_positions(inputs: Inputs) -> list[list[int]] | None:
    """Positions that count up and start again at 0, with no mask, are how transformers knows packed samples."""
    if "position_ids" not in inputs or "attention_mask" in inputs:
        return None
    positions = inputs["position_ids"].cpu().expand_as(inputs["input_ids"])
    is_start = positions == 0
    counts_up_or_restarts = (positions.diff() == 1) | is_start[:, 1:]
    if not (is_start[:, 0].all() and counts_up_or_restarts.all()):
        return None
    return [row.nonzero().flatten().tolist() for row in is_start]


def _check_boundaries_agree(inputs: Inputs, starts: list[list[int]]) -> None:
    """Raise UnsafeCall if an input that marks the samples' edges puts them elsewhere than `starts` does."""
    ids = inputs["input_ids"]
    expected = []  # counted through all rows
    for row, columns in enumerate(starts):
        expected += [row * ids.shape[1] + column for column in columns]
    expected.append(ids.numel())

    for name in ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"):
        if name not in inputs:
            continue
        values = inputs[name].flatten().tolist()
        edges = _edges_of_runs(values) if name == "seq_idx" else values
        if list(dict.fromkeys(edges)) != expected:  # TRL repeats the last edge
            raise UnsafeCall(f"{name} says more than the positions do")


def _edges_of_runs(values: list[int]) -> list[int]:
    """[0, 0, 1, 1, 1] gives [0, 2, 5]."""
    changes = [index for index in range(1, len(values)) if values[index] != values[index - 1]]
    return [0, *changes, len(values)]
