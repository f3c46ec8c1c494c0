"""Comparing a saved model with the base model that it was fine-tuned from."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ..findings import Finding, FreezeError
from ..models.hub import explaining_hub_errors
from .layout import read_weight_file, survey
from .scan import Scanned, chunks
from .scanner import Scanner
from .serving import Saved
from .stored import ITEM_SIZES, StoredTensor
from .structure import Tensors, tensor_finding, without_first_part
from .values import blew_up, report_drift, report_frozen_changes

if TYPE_CHECKING:
    import torch

    from .expected_weights import ExpectedWeights

_ELEMENTS_AT_A_TIME = 2**20
# The ends of the names of buffers that older releases saved, and that a new save may leave out.
_OLD_BUFFER = re.compile(r"(inv_freq|position_ids|masked_bias|(attn|attention)\.bias|num_batches_tracked)$")
_TORCH_NAMES = {"F64": "float64", "F32": "float32", "BF16": "bfloat16", "F16": "float16"}


class BaseModel:
    """The tensors of a base model on disk, given as a folder or a Hub id."""

    def __init__(self, source: str | Path) -> None:
        layout = survey(_local_copy(source))
        files = [layout.attempt(path, partial(read_weight_file, path)) for path in layout.weights]
        if not files or None in files:
            reason = layout.findings[0].message if layout.findings else "It holds no weights."
            raise FreezeError(f"Cannot use {source} as the base model. {reason}")
        self.stored: dict[str, StoredTensor] = {}
        for contents in files:
            if contents is not None:
                self.stored.update({tensor.name: tensor for tensor in contents.tensors})
        self.files = Saved(layout.folder, self.stored)
        self._scanner = Scanner()

    def counterparts(self, tensors: Tensors, expected: "ExpectedWeights | None") -> Tensors:
        """Scan and return the base's tensor for each saved key that has one, even if the base names it otherwise."""
        base_keys = {key: key for key in tensors if key in self.stored}
        if expected is not None:
            base_keys.update(self._keys_of_same_weights(tensors, expected))
        scanned = self._scanner.scan([self.stored[key] for key in base_keys.values()])
        return dict(zip(base_keys, scanned, strict=True))

    def _keys_of_same_weights(self, tensors: Tensors, expected: "ExpectedWeights") -> dict[str, str]:
        """Map each saved key to the base's key that loads into the same weight.

        Keys that the loader fuses, splits or transposes are left out: they cannot be compared one to one.
        """
        base_key_by_names = {}
        for group in expected.groups(self.stored):
            if not group.reshaped:
                base_key_by_names[group.names] = group.keys[0]
        base_keys = {}
        for group in expected.groups(tensors):
            if not group.reshaped and group.names in base_key_by_names:
                base_keys[group.keys[0]] = base_key_by_names[group.names]
        return base_keys

    def check_for_losses(self, tensors: Tensors, expected: "ExpectedWeights | None") -> Iterator[Finding]:
        """Warn of the base model's tensors that the save has dropped, such as a multi-token prediction head.

        Those that the model's class does load are not reported here, but by the check for missing keys.
        """
        kept = set(tensors)
        # One of the two may have been saved with a head, and so with a prefix.
        kept.update(without_first_part(key) for key in tensors)
        if expected is None:
            kept.update(key for key in self.stored if without_first_part(key) in tensors)
        else:
            for group in expected.groups(self.stored):
                kept.update(group.keys)
        lost = [key for key in self.stored if key not in kept and not _OLD_BUFFER.search(key)]
        problem = "of the base model are not in this save. Likely a part that transformers does not load."
        fix = "If whatever serves the model needs them, copy them from the base."
        return tensor_finding("lost-tensors", lost, tensors, problem, fix, "warning")


def check_against_base(
    tensors: Tensors, base: Tensors, frozen_keys: set[str] | None, vouched: set[str]
) -> Iterator[Finding]:
    """Report tensors that blew up, trainable ones that never moved, and frozen ones that changed.

    `frozen_keys` is None if it is not known what was frozen. `vouched` are the keys whose values are known to be those
    that the model in memory had.
    """
    blown = [key for key, before in base.items() if before.peak and blew_up(tensors[key], before.peak)]
    changed, unmoved = [], []
    if frozen_keys is not None:
        for key, before in base.items():
            same = _same_values(tensors[key], before)
            if key in frozen_keys and same is False:
                changed.append(key)
            elif key not in frozen_keys and same:
                unmoved.append(key)
    yield from report_drift(tensors, "the base model", blown, unmoved)
    maybe_damaged = [key for key in changed if key not in vouched]
    yield from report_frozen_changes(tensors, "the base model", maybe_damaged, vouched=False)
    changed_in_memory = [key for key in changed if key in vouched]
    yield from report_frozen_changes(tensors, "the base model", changed_in_memory, vouched=True)


def equals_base(tensors: Tensors, base: Tensors, is_adapter: bool) -> Iterator[Finding]:
    """Warn if the save computes just what the base model does. `base` has its tensors under the saved keys."""
    if is_adapter:
        changing = {key: scanned for key, scanned in tensors.items() if ".lora_A." not in key}
        is_same = all(".lora_B." in key and scanned.peak == 0 for key, scanned in changing.items())
        message, fix = "Every lora_B matrix is zeros, so the adapter changes nothing.", "Save the model that trained."
    else:
        changing = tensors
        is_same = all(key in base and _same_values(scanned, base[key]) for key, scanned in tensors.items())
        message = "Every tensor equals the base model's, so nothing of the fine-tune is here."
        fix = "Save the model that trained. Merge an adapter with merge_and_unload(), and not unload()."
    if changing and is_same:
        yield Finding("equals-base", "warning", message, fix, str(next(iter(tensors.values())).tensor.path.parent))


def _local_copy(source: str | Path) -> Path:
    """Return `source` if it exists on disk, or else download its config and weights from the Hub."""
    from huggingface_hub import snapshot_download

    with explaining_hub_errors(str(source)):
        if Path(source).exists():
            return Path(source)
        wanted = ["*config.json", "chat_template*", "model*.safetensors*"]
        return Path(snapshot_download(str(source), allow_patterns=wanted))


def _same_values(saved: Scanned, base: Scanned) -> bool | None:
    """Return whether `saved` equals `base`, perhaps after rounding to 16 bits; None if they cannot be compared."""
    import torch

    if saved.digest == base.digest:
        return True
    if saved.tensor.shape != base.tensor.shape:
        return None
    for tensor in (saved.tensor, base.tensor):
        if not tensor.in_order or tensor.dtype not in _TORCH_NAMES:
            return None
    # The dtypes that the base may have been cast through; float64 rounds nothing. One must explain every chunk.
    casts = [torch.float64, torch.bfloat16, torch.float16]
    for saved_chunk, base_chunk in zip(_value_chunks(saved.tensor), _value_chunks(base.tensor), strict=True):
        casts = [dtype for dtype in casts if torch.equal(saved_chunk, base_chunk.to(dtype).to(saved_chunk.dtype))]
        if not casts:
            return False
    return True


def _value_chunks(tensor: StoredTensor) -> Iterator["torch.Tensor"]:
    """Yield a stored tensor's values as flat tensors, each of which overwrites the one before."""
    import torch

    for chunk in chunks(tensor, _ELEMENTS_AT_A_TIME * ITEM_SIZES[tensor.dtype]):
        yield torch.frombuffer(chunk, dtype=getattr(torch, _TORCH_NAMES[tensor.dtype]))
