"""A save against the model that it was tuned from."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..findings import Finding, FreezeError
from ..models.hub import explaining_hub_errors
from .layout import read_weight_file, survey
from .scan import Scanned, chunks
from .scanner import Scanner
from .stored import ITEM_SIZES, StoredTensor
from .structure import Tensors, tensor_finding
from .values import blew_up, report_drift, report_frozen_changes

if TYPE_CHECKING:
    from .expected_weights import ExpectedWeights

_ELEMENTS_AT_A_TIME = 2**20
_OLD_BUFFER = re.compile(r"(inv_freq|position_ids|masked_bias|(attn|attention)\.bias|num_batches_tracked)$")
_TORCH_NAMES = {"F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class BaseModel:
    def __init__(self, source: str | Path) -> None:
        layout = survey(_local_copy(source))
        contents = [layout.attempt(path, lambda path=path: read_weight_file(path)) for path in layout.weights]  # type: ignore[misc]
        if not contents or None in contents:
            reason = layout.findings[0].message if layout.findings else "It holds no weights."
            raise FreezeError(f"Cannot use {source} as the base model. {reason}")
        self.stored = {tensor.name: tensor for part in contents if part for tensor in part.tensors}
        self._scanner = Scanner()

    def counterparts(self, tensors: Tensors, expected: "ExpectedWeights | None") -> Tensors:
        """The base's tensor for each saved key that has one, under whichever name."""
        names = {key: key for key in tensors if key in self.stored}
        if expected is not None:
            theirs = {group.names: group.keys[0] for group in expected.groups(self.stored) if not group.reshaped}
            ours = (group for group in expected.groups(tensors) if not group.reshaped and group.names in theirs)
            names.update({group.keys[0]: theirs[group.names] for group in ours})
        return dict(zip(names, self._scanner.scan([self.stored[name] for name in names.values()]), strict=True))

    def check_for_losses(self, tensors: Tensors, expected: "ExpectedWeights | None") -> Iterator[Finding]:
        """Its tensors that the save's class does not load, such as a head for multi-token prediction."""
        kept = {key for group in expected.groups(self.stored) for key in group.keys} if expected else set()
        # One of the two may have been saved with a head, and so with a prefix.
        kept |= {name for key in tensors for name in (key, key.partition(".")[2])}
        lost = [key for key in self.stored if key not in kept and not _OLD_BUFFER.search(key)]
        lost = [key for key in lost if expected or key.partition(".")[2] not in tensors]
        problem = "of the base model are not in this save. Likely a part that transformers does not load."
        fix = "If whatever serves the model needs them, copy them from the base."
        return tensor_finding("lost-tensors", lost, tensors, problem, fix, "warning")


def check_against_base(
    tensors: Tensors, base: Tensors, frozen_keys: set[str] | None, vouched: set[str]
) -> Iterator[Finding]:
    """`vouched` are the keys that are as they were when the model in memory had them too."""
    blown = [key for key, before in base.items() if before.peak and blew_up(tensors[key], before.peak)]
    changed, unmoved = [], []
    for key, before in base.items() if frozen_keys is not None else ():
        same = _same_values(tensors[key], before)
        if key in (frozen_keys or ()) and same is False:
            changed.append(key)
        elif key not in (frozen_keys or ()) and same:
            unmoved.append(key)
    yield from report_drift(tensors, "the base model", blown, unmoved)
    for known in (False, True):
        yield from report_frozen_changes(
            tensors, "the base model", [k for k in changed if (k in vouched) == known], known
        )


def _local_copy(source: str | Path) -> Path:
    from huggingface_hub import snapshot_download

    with explaining_hub_errors(str(source)):
        wanted = ["config.json", "model*.safetensors*"]
        return Path(source if Path(source).exists() else snapshot_download(str(source), allow_patterns=wanted))


def _same_values(saved: Scanned, base: Scanned) -> bool | None:
    """Equal, or equal to the base after a passage through a 16-bit dtype. None if they cannot be compared."""
    import torch

    if saved.digest == base.digest:
        return True
    pair = (saved.tensor, base.tensor)
    if pair[0].shape != pair[1].shape or not all(t.in_order and t.dtype in _TORCH_NAMES for t in pair):
        return None
    routes = [torch.float64, torch.bfloat16, torch.float16]
    for ours, theirs in zip(_values(saved.tensor), _values(base.tensor), strict=True):
        routes = [dtype for dtype in routes if torch.equal(ours, theirs.to(dtype).to(ours.dtype))]
        if not routes:
            return False
    return True


def _values(tensor: StoredTensor) -> Iterator[Any]:
    import torch

    for chunk in chunks(tensor, _ELEMENTS_AT_A_TIME * ITEM_SIZES[tensor.dtype]):
        yield torch.frombuffer(chunk, dtype=getattr(torch, _TORCH_NAMES[tensor.dtype]))
