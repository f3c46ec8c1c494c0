"""One call of the decoder: whether the prefix's output is known to be all that it needs, and what that depends on."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any

import torch
import xxhash
from torch import nn

from ..models.meta import attention_of
from ..models.torch_internals import forward_hook_tables
from ..models.tree import is_kv_cache

_EXTRA_OUTPUTS = ("output_router_logits", "output_hidden_states", "output_attentions")
TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")
# Where packed samples begin, which the positions say too.
_BOUNDARY_INPUTS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "max_length_q", "max_length_k")
BATCH_INPUTS = (*TOKEN_INPUTS, *_BOUNDARY_INPUTS)
_IDLE_INPUTS = ("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "return_dict", "use_cache")
_BOOKKEEPING = "name_or_path architectures use_cache transformers_version dtype torch_dtype problem_type".split()
_ENGINE_STATE = ("_", "ds_", "applied_", "gradient_checkpointing")
_LIBRARIES = ("hf_freeze.", "accelerate.", "deepspeed.", "peft.", "torch.", "transformers.", "trl.")
_SCALARS = (bool, int, float, str, type(None))


class Reads(Enum):
    """How much of the model's output its caller may look at."""

    LABELLED_POSITIONS = auto()
    ALL_POSITIONS = auto()
    ANYTHING = auto()


class UnsafeCall(Exception):
    """The text completes "batches where ..."."""


@dataclass(frozen=True)
class DecoderCall:
    inputs: dict[str, Any]  # without those that are None
    context: str  # all but the tokens and the weights
    starts: list[list[int]] | None  # of the samples in each row, if any row is packed

    @property
    def ids(self) -> torch.Tensor:
        return self.inputs["input_ids"]

    @property
    def form(self) -> tuple[str, bool]:
        """What decides whether packed samples are kept apart. Flash attention does it only in a batch of one row."""
        return self.context, len(self.ids) > 1

    @cached_property
    def key(self) -> str:
        """The same only for calls whose prefix gives the same bits."""
        digest = xxhash.xxh3_128(self.context.encode())
        for name in (name for name in BATCH_INPUTS if name in self.inputs):
            value = torch.as_tensor(self.inputs[name]).cpu()
            digest.update(f"{name} {value.shape} {value.dtype}".encode() + value.numpy().tobytes())
        return digest.hexdigest()

    def predicted_for(self, batch: Any) -> "DecoderCall | None":
        """The call that another batch will lead to, if the decoder gets its tensors as they are. They are not moved."""
        try:
            taken = {name: batch[name] for name in BATCH_INPUTS if name in self.inputs}
            inputs = {name: value for name, value in self.inputs.items() if type(value) in _SCALARS} | taken
            tensors = [inputs[name] for name in TOKEN_INPUTS if name in inputs]
            if all(_is_per_token(value, tensors[0]) for value in tensors):
                return DecoderCall(inputs, self.context, _sample_starts(inputs))
        except (KeyError, IndexError, TypeError, AttributeError, UnsafeCall):
            pass
        return None


def understand(inputs: dict[str, Any], decoder: nn.Module, parts: list[nn.Module], reads: Reads) -> DecoderCall:
    """`parts` are the modules that compute the prefix. Raises UnsafeCall for all that is not known to be safe."""
    inputs = {name: value for name, value in inputs.items() if value is not None}
    config = getattr(decoder, "config", decoder)
    for name in (name for name in _EXTRA_OUTPUTS if inputs.get(name, getattr(config, name, False))):
        raise UnsafeCall(f"{name} needs more from the frozen layers than their last hidden state")
    ids = inputs.get("input_ids")
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2:
        raise UnsafeCall("the decoder is given embeddings (images, a soft prompt) and not only token ids")
    options = {n: value for n, value in inputs.items() if n not in BATCH_INPUTS + _IDLE_INPUTS}
    for name in (name for name, value in options.items() if type(value) not in _SCALARS):
        raise UnsafeCall(f"the decoder also takes {'a key-value cache' if is_kv_cache(inputs[name]) else name}")
    for name in (name for name in TOKEN_INPUTS if name in inputs and not _is_per_token(inputs[name], ids)):
        raise UnsafeCall(f"{name} is not one value a token")
    is_checkpointed = decoder.training and getattr(decoder, "gradient_checkpointing", False)
    keeps_keys = bool(inputs.get("use_cache", getattr(config, "use_cache", False))) and not is_checkpointed
    if keeps_keys and reads is Reads.ANYTHING:
        raise UnsafeCall("a loss of your own may reuse past_key_values (if it does not, set config.use_cache = False)")
    if reads is Reads.ANYTHING and users_hooks(parts):
        raise UnsafeCall("a loss of your own may read what a hook sees in the frozen layers")
    device = ids.device.type
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    given = sorted(name for name in _BOUNDARY_INPUTS if name in inputs)
    attention = attention_of(config)
    context = [autocast, keeps_keys, given, options, attention, _settings(config), *map(_state, parts)]
    return DecoderCall(inputs, repr(context), _sample_starts(inputs))


def _is_per_token(value: Any, ids: torch.Tensor) -> bool:
    is_matrix = isinstance(value, torch.Tensor) and value.ndim == 2
    return is_matrix and value.shape[1] == ids.shape[1] and not value.is_floating_point()


def _settings(owner: Any) -> list[tuple[str, Any]]:
    def is_plain(value: Any) -> bool:
        items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else None
        return type(value) in _SCALARS if items is None else all(map(is_plain, items))

    named = (item for item in vars(owner).items() if not item[0].startswith(_ENGINE_STATE))
    return sorted(item for item in named if item[0] not in _BOOKKEEPING and is_plain(item[1]))


def _state(module: nn.Module) -> Any:
    """What a callback may have switched: dropout, train or eval, an adapter's scale, the code."""
    hooks = [_code_name(table[key]) for table, key in users_hooks([module])]
    hooks += _wrapper_names(vars(module).get("forward"), set())
    return type(module).__name__, _code_name(module.forward), hooks, _settings(module)


def users_hooks(modules: Iterable[nn.Module]) -> list[tuple[dict[int, Any], int]]:
    """Each as its table and its key there."""
    tables = (table for module in modules for table in forward_hook_tables(module) if table)
    return [(table, key) for table in tables for key in table if not _code_name(table[key]).startswith(_LIBRARIES)]


def _wrapper_names(function: Any, seen: set[int]) -> list[str]:
    """The names of the user's functions in a chain of wrappers. functools.wraps does not hide them."""
    if id(function) in seen:
        return []
    seen = seen | {id(function)}
    names: list[str]
    if isinstance(function, partial):
        names, inner = [], [function.func, *function.args, *function.keywords.values()]
    elif inspect.ismethod(function):
        is_own_method = function.__func__ is getattr(type(function.__self__), function.__name__, None)
        names, inner = [], [] if is_own_method else [function.__func__]
    elif inspect.isfunction(function):
        names = [f"{function.__globals__.get('__name__')}.{function.__code__.co_name}"]
        inner = [*(cell.cell_contents for cell in function.__closure__ or ()), *(function.__defaults__ or ())]
    else:
        return []
    own = [name for name in names if not name.startswith(_LIBRARIES)]
    return own + [name for item in inner for name in _wrapper_names(item, seen)]


def _code_name(function: Any) -> str:
    function = inspect.unwrap(function)
    function = getattr(function, "func", function)
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', type(function).__name__)}"


def _sample_starts(inputs: dict[str, Any]) -> list[list[int]] | None:
    """Positions that start again at 0, with no mask, are how transformers knows packed samples."""
    ids, positions, starts = inputs["input_ids"], inputs.get("position_ids"), None
    if positions is not None and "attention_mask" not in inputs:
        positions = positions.cpu().expand_as(ids)
        is_first = positions == 0
        if is_first[:, 0].all() and ((positions.diff() == 1) | is_first[:, 1:]).all():
            starts = [row.nonzero().flatten().tolist() for row in is_first]
    for name in (name for name in ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx") if name in inputs):
        edges = inputs[name].flatten().tolist()
        if name == "seq_idx":
            edges = [0, *(i for i in range(1, len(edges)) if edges[i] != edges[i - 1]), len(edges)]
        flat = [row * ids.shape[1] + start for row, of_row in enumerate(starts or ()) for start in of_row]
        if list(dict.fromkeys(edges)) != [*flat, ids.numel()]:  # TRL adds empty samples
            raise UnsafeCall(f"{name} says more than the positions do")
    return starts if starts and any(len(row) > 1 for row in starts) else None
