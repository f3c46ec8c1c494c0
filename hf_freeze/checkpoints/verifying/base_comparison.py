"""Comparing a saved model with the base model that it was fine-tuned from."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ...findings import Finding, FreezeError
from ..files.fetching import fetch_model
from ..files.folder_survey import saved_tensors
from ..files.tensor_reader import FLOATS, read_elements
from .parallel_scanner import Scanner
from .serving_checks import Saved
from .structure_checks import Tensors, tensor_finding, without_first_part
from .tensor_pass import Scanned
from .value_checks import blew_up, report_drift, report_frozen_changes

if TYPE_CHECKING:
    from .expected_weights import ExpectedWeights

_ELEMENTS_AT_A_TIME = 2**20
_OLD_BUFFER = re.compile(r"(inv_freq|position_ids|masked_bias|(attn|attention)\.bias|num_batches_tracked)$")


class BaseModel:
    """The tensors of a base model on disk, given as a folder or a Hub id."""

    def __init__(self, source: str | Path) -> None:
        folder = Path(source) if Path(source).exists() else fetch_model(str(source))
        try:
            self.stored = saved_tensors(folder)
        except FreezeError as error:
            raise FreezeError(f"Cannot use {source} as the base model. {error}") from error
        self.files = Saved(folder if folder.is_dir() else folder.parent, self.stored)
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
        if "quantization_config" in self.files.json("config.json"):
            # Unpacking makes one weight of the packed bits and the scales that lie beside it or under its name.
            places = {*kept, *map(_parent_of, kept)}
            kept.update(key for key in self.stored if _parent_of(key) in places)
        lost = [key for key in self.stored if key not in kept and not is_old_buffer(key)]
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


def is_old_buffer(key: str) -> bool:
    """Whether a key is that of a buffer which older releases saved, and which no loader misses."""
    return bool(_OLD_BUFFER.search(key))


def _parent_of(key: str) -> str:
    return key.rpartition(".")[0]


def _same_values(saved: Scanned, base: Scanned) -> bool | None:
    """Return whether `saved` equals `base`, perhaps after rounding to 16 bits; None if they cannot be compared."""
    import torch

    if saved.digest == base.digest:
        return True
    if saved.tensor.shape != base.tensor.shape:
        return None
    for tensor in (saved.tensor, base.tensor):
        if not tensor.in_order or tensor.dtype not in FLOATS:
            return None
    # The dtypes that the base may have been cast through; float64 rounds nothing. One must explain every chunk.
    casts = [torch.float64, torch.bfloat16, torch.float16]
    for start in range(0, saved.tensor.numel, _ELEMENTS_AT_A_TIME):
        span = range(start, min(saved.tensor.numel, start + _ELEMENTS_AT_A_TIME))
        ours, theirs = read_elements(saved.tensor, span), read_elements(base.tensor, span)
        casts = [dtype for dtype in casts if torch.equal(ours, theirs.to(dtype).to(ours.dtype))]
        if not casts:
            return False
    return True
