"""Checking saved values: by themselves, against the model in memory, and against the start of training.

A tensor's "peak" is its largest magnitude.
"""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...findings import Finding
from ...models.adapters import may_start_at_zero, other_lora_half
from .bit_sums import BitSums
from .structure_checks import Tensors, keys_of, packed_keys, tensor_finding
from .tensor_pass import Scanned

if TYPE_CHECKING:
    from ..files.key_map import KeyGroup

# Fine-tuning hardly changes a matrix's largest weight; fp16 Adam was seen to multiply it by 240.
BLOW_UP_FACTOR = 50
_BLOW_UP_FLOOR = 4.0
# T5's embeddings, the largest that we know of, stay under 1,000.
_LARGE = 1e4
_ABSURD = 1e6
# Some models start a small gate or mixing table at zero on purpose.
_SMALLEST_MATRIX = 65
# Each number between two dots, as the 3 and the 7 in layers.3.experts.7.weight.
_INDEX = re.compile(r"\.\d+(?=\.)")
_MEANT = "Check that this is meant."
_FP16_FIX = "Go back to an earlier checkpoint. Do not train after model.half(); use bf16, or fp16 on fp32 weights."


@dataclass(frozen=True)
class Fingerprint:
    """A summary of a weight in memory, to compare with its saved copy."""

    sums: BitSums
    peak: float
    dtype: str
    in_order: bool  # the ranks' shards, one after another, are the elements in row-major order


Fingerprints = dict[str, Fingerprint]


@dataclass
class StartingWeights:
    """The weights as they were when training began, and which of them should change."""

    fingerprints: Fingerprints
    frozen: set[str]  # then and ever since
    should_have_moved: set[str] = field(default_factory=set)
    peaks: dict[str, float] = field(default_factory=dict)  # at the last sound save, so that steady growth passes


def is_matrix(scanned: Scanned) -> bool:
    """Return whether a tensor is floating point, with at least two dimensions longer than 1."""
    long_dimensions = [length for length in scanned.tensor.shape if length > 1]
    return scanned.peak is not None and len(long_dimensions) >= 2


def check_values(
    tensors: Tensors, weights: Collection[str] | None, meant: Collection[str], may_be_off: Collection[str]
) -> Iterator[Finding]:
    """Report tensors that hold NaN or inf, and matrices of zeros.

    `weights` are the keys of parameters, or None if that is not known. `meant` are the keys whose zeros or infinities
    are known to be on purpose. `may_be_off` are those that people set to zero to switch a block off.
    """
    packed = packed_keys(tensors)
    to_check = {key: scanned for key, scanned in tensors.items() if key not in meant and key not in packed}
    yield from _check_finite(to_check, weights)
    yield from _check_zeros(to_check, may_be_off)


def _check_finite(tensors: Tensors, weights: Collection[str] | None) -> Iterator[Finding]:
    """Report NaN and inf as errors, except that inf is allowed in a buffer and only a warning in a bias."""
    broken, infinite_biases = [], []
    for key, scanned in tensors.items():
        if scanned.finite:
            continue
        is_infinite = scanned.peak == math.inf  # and free of NaN
        is_buffer = weights is not None and key not in weights
        if is_infinite and is_buffer:
            continue  # a mask may hold infinities
        if is_infinite and key.endswith("bias"):
            infinite_biases.append(key)
        else:
            broken.append(key)
    problem = "hold NaN or inf. Likely fp16 weights trained without an fp32 copy, or a run that diverged."
    yield from tensor_finding("non-finite", broken, tensors, problem, _FP16_FIX)
    problem = "hold inf, as a bias that bans tokens does."
    yield from tensor_finding("non-finite", infinite_biases, tensors, problem, _MEANT, "warning")


def _check_zeros(tensors: Tensors, may_be_off: Collection[str]) -> Iterator[Finding]:
    """Report weight matrices that are all zeros: as errors, or as warnings for the keys in `may_be_off`."""
    unwritten, switched_off = [], []
    for key, scanned in tensors.items():
        if scanned.peak == 0 and is_matrix(scanned) and _should_not_be_zero(key, scanned):
            if key in may_be_off:
                switched_off.append(key)
            else:
                unwritten.append(key)
    problem = "are all zeros. Likely space that was reserved and never written."
    yield from tensor_finding("zero-matrix", unwritten, tensors, problem)
    problem = "are all zeros, as in a new layer that starts as the identity."
    yield from tensor_finding("zero-matrix", switched_off, tensors, problem, _MEANT, "warning")


def _should_not_be_zero(key: str, scanned: Scanned) -> bool:
    """Return whether zeros would be suspect: this is a large or LoRA weight, of no kind that starts at zero."""
    is_stacked_experts = len(scanned.tensor.shape) == 3 and "bias" not in key
    is_weight = key.endswith("weight") or is_stacked_experts
    is_large_or_lora = scanned.tensor.numel >= _SMALLEST_MATRIX or other_lora_half(key) is not None
    return is_weight and is_large_or_lora and not may_start_at_zero(key)


def check_magnitudes(tensors: Tensors, weights: Collection[str] | None, vouched: Collection[str]) -> Iterator[Finding]:
    """Report matrices with huge values, going by fixed limits. It is for tensors that no base model has.

    `weights` are the keys of parameters, if known. `vouched` are the keys whose values the model in memory had too;
    they get at most a warning.
    """
    packed = packed_keys(tensors)
    absurd, large = [], []
    for key, scanned in tensors.items():
        is_parameter = weights is not None and key in weights
        is_weight = key.endswith("weight") or (is_parameter and "bias" not in key)
        if key in packed or not is_weight or not is_matrix(scanned) or not scanned.finite:
            continue
        peak = scanned.peak or 0
        if peak > _ABSURD and key not in vouched:
            absurd.append(key)
        elif peak > _LARGE:
            large.append(key)
    problem = "have values above {:,.0f}, far beyond those of a trained matrix. Likely a run that diverged."
    yield from tensor_finding("blown-up", absurd, tensors, problem.format(_ABSURD), _FP16_FIX)
    yield from tensor_finding("blown-up", large, tensors, problem.format(_LARGE), _MEANT, "warning")


def blew_up(scanned: Scanned, before: float) -> bool:
    """Return whether a finite matrix has grown far past its earlier peak, `before`."""
    limit = max(BLOW_UP_FACTOR * before, _BLOW_UP_FLOOR)
    return is_matrix(scanned) and scanned.finite and (scanned.peak or 0) > limit


def report_drift(tensors: Tensors, origin: str, blown: list[str], unmoved: list[str]) -> Iterator[Finding]:
    """Yield an error for the keys that blew up since `origin`, and a warning for trainable ones that never moved."""
    largest = max((tensors[key].peak or 0 for key in blown), default=0)
    problem = f"grew to over {BLOW_UP_FACTOR} times their size in {origin} (up to {largest:.3g}). The run diverged."
    yield from tensor_finding("blown-up", blown, tensors, problem, f"{_FP16_FIX} Otherwise lower the learning rate.")
    # An expert may rightly be unchanged, if no token chose it.
    unmoved = [key for key in unmoved if is_matrix(tensors[key]) and not _is_expert(key)]
    problem = f"are trainable but identical to {origin}. No gradient reached them, or their updates rounded away."
    yield from tensor_finding("never-moved", unmoved, tensors, problem, "Freeze them if they are unused.", "warning")


def _is_expert(key: str) -> bool:
    """Return whether a key has two indices, taken to be those of a layer and of an expert in it."""
    return len(_INDEX.findall(key)) >= 2


def report_frozen_changes(tensors: Tensors, origin: str, keys: list[str], vouched: bool) -> Iterator[Finding]:
    """Yield a finding for frozen keys that differ from `origin`.

    It is only a warning if `vouched`: the model in memory had these values too, so the save is not at fault.
    """
    problem = f"are frozen but differ from {origin}. Something wrote to them"
    if vouched:
        problem += ", as a moving average does."
        return tensor_finding("frozen-changed", keys, tensors, problem, _MEANT, "warning")
    return tensor_finding("frozen-changed", keys, tensors, f"{problem}, or the save is damaged.")


def matches(group: "KeyGroup", tensors: Tensors, fingerprints: Fingerprints, loaded: bool = False) -> bool | None:
    """Return whether a group's saved values are those of the fingerprints, or None if that cannot be told.

    `loaded` says that the model was loaded from the save, and not the save written from the model.
    """
    if any(name not in fingerprints for name in group.names):
        return None
    live = [fingerprints[name] for name in group.names]
    exact_dtypes = {live[0].dtype}
    if not loaded:
        # Saving in fp32 loses nothing. But an engine that loads into another dtype may take its masters' finer values.
        exact_dtypes.add("F32")
    saved_sums = []
    for key in group.keys:
        saved = tensors[key]
        if saved.sums is None or saved.tensor.dtype not in exact_dtypes:
            return None
        saved_sums.append(saved.sums)
    if live[0].in_order and not group.reshaped:
        return all(sums == live[0].sums for sums in saved_sums)
    # The elements may be in another order, so only the plain sum can be compared.
    saved_total = sum(sums.plain for sums in saved_sums)
    live_total = sum(fingerprint.sums.plain for fingerprint in live)
    return saved_total == live_total


def matches_in_order(group: "KeyGroup", tensors: Tensors, fingerprints: Fingerprints) -> bool:
    """Return whether a group's saved tensors, one after another, are exactly the weight that was loaded from them."""
    if not matches(group, tensors, fingerprints, loaded=True):
        return False
    joined = BitSums()
    for key in group.keys:
        joined += tensors[key].sums or BitSums()
    return joined == fingerprints[group.names[0]].sums


def check_against_memory(now: Fingerprints, groups: list["KeyGroup"], tensors: Tensors) -> Iterator[Finding]:
    """Report saved tensors that are proved to differ from the model in memory."""
    keys = keys_of(group for group in groups if matches(group, tensors, now) is False)
    return tensor_finding("not-as-in-memory", keys, tensors, "differ from the model in memory, so the save is damaged.")


def check_against_start(start: StartingWeights, groups: list["KeyGroup"], tensors: Tensors) -> Iterator[Finding]:
    """Compare the save with the weights as they were when training began.

    Report tensors that blew up, trainable ones that never moved, and frozen ones that changed.
    """
    blown, changed, unmoved = [], [], []
    sorted_peaks = sorted(fingerprint.peak for fingerprint in start.fingerprints.values())
    for group in groups:
        names = set(group.names)
        if not names <= start.fingerprints.keys():
            continue
        earlier_peak = max(_earlier_peak(start, name) for name in names)
        if earlier_peak == 0:
            earlier_peak = sorted_peaks[len(sorted_peaks) // 2]  # a weight that began at zero is held to the median
        blown += [key for key in group.keys if blew_up(tensors[key], earlier_peak)]
        is_unchanged = matches(group, tensors, start.fingerprints)  # None if it cannot be told
        if is_unchanged is False and names <= start.frozen:
            changed += group.keys
        if is_unchanged and names <= start.should_have_moved:
            unmoved += group.keys
    yield from report_drift(tensors, "the start of training", blown, unmoved)
    # Only a warning: if the save differs from the model in memory, check_against_memory reports the error.
    yield from report_frozen_changes(tensors, "the start of training", changed, vouched=True)


def _earlier_peak(start: StartingWeights, name: str) -> float:
    """Return the larger of a weight's peaks at the start of training and at the last sound save."""
    return max(start.fingerprints[name].peak, start.peaks.get(name, 0))


def meant_in_run(start: Fingerprints, now: Fingerprints, groups: list["KeyGroup"], tensors: Tensors) -> Iterator[str]:
    """Yield the keys whose zeros, NaN or inf, if they have any, come from the model and not from a bad save.

    These had the same peak (or a NaN) when training began, or are all zeros in memory too.
    """
    for group in groups:
        at_start = start.get(group.names[0])
        for key in group.keys:
            peak = tensors[key].peak
            was_so_at_start = at_start is not None and (at_start.peak == peak or math.isnan(at_start.peak))
            is_zero_in_memory = peak == 0 and matches(group, tensors, now)
            if was_so_at_start or is_zero_in_memory:
                yield key
