"""Saved values: against sense, and against the weights that training began with."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..findings import Finding
from ..models.adapters import may_start_at_zero, other_lora_half
from .bit_sums import BitSums
from .scan import Scanned
from .structure import Tensors, packed_keys, tensor_finding

if TYPE_CHECKING:
    from .expected_weights import KeyGroup

# Fine-tuning hardly changes a matrix's largest weight; fp16 Adam was seen to multiply it by 240.
BLOW_UP_FACTOR = 50
_BLOW_UP_FLOOR = 4.0
# T5's embeddings, the largest that we know of, stay under 1,000.
_LARGE, _ABSURD = 1e4, 1e6
# Some models start a small gate or mixing table at zero on purpose.
_SMALLEST_MATRIX = 65
_MEANT = "Check that this is meant."
_FP16_FIX = "Go back to an earlier checkpoint. Do not train after model.half(); use --bf16, or --fp16 on fp32 weights."


@dataclass(frozen=True)
class Fingerprint:
    sums: BitSums
    peak: float
    dtype: str
    in_order: bool


Fingerprints = dict[str, Fingerprint]


@dataclass
class StartingWeights:
    """What a run knows about where it began."""

    fingerprints: Fingerprints
    frozen: set[str]  # then and ever since
    should_have_moved: set[str] = field(default_factory=set)
    peaks: dict[str, float] = field(default_factory=dict)  # at the last sound save, so that steady growth passes


def is_matrix(scanned: Scanned) -> bool:
    return scanned.peak is not None and sum(length > 1 for length in scanned.tensor.shape) > 1


def check_values(
    tensors: Tensors, weights: Collection[str] | None, meant: Collection[str], may_be_off: Collection[str]
) -> Iterator[Finding]:
    """`weights` are the keys known to be parameters: a mask buffer may hold infinities.

    `meant` are those whose zeros or infinities are known to be on purpose. `may_be_off` are those that people zero.
    """
    packed = packed_keys(tensors)
    tensors = {key: scanned for key, scanned in tensors.items() if key not in meant and key not in packed}
    bad = [key for key, scanned in tensors.items() if not scanned.finite]
    bad = [key for key in bad if weights is None or key in weights or math.isnan(tensors[key].peak or 0)]
    bans = [key for key in bad if tensors[key].peak == math.inf and key.endswith("bias")]
    problem = "hold NaN or inf. Likely fp16 weights trained without an fp32 copy, or a run that diverged."
    yield from tensor_finding("non-finite", (key for key in bad if key not in bans), tensors, problem, _FP16_FIX)
    yield from tensor_finding(
        "non-finite", bans, tensors, "hold inf, as a bias that bans tokens does.", _MEANT, "warning"
    )
    zero = [
        key
        for key, scanned in tensors.items()
        if scanned.peak == 0 and is_matrix(scanned) and _never_zero(key, scanned)
    ]
    problem = "are all zeros. Likely space that was reserved and never written."
    yield from tensor_finding("zero-matrix", (key for key in zero if key not in may_be_off), tensors, problem)
    problem = "are all zeros, as in a new layer that starts as the identity."
    yield from tensor_finding(
        "zero-matrix", (key for key in zero if key in may_be_off), tensors, problem, _MEANT, "warning"
    )


def check_magnitudes(tensors: Tensors, weights: Collection[str] | None, vouched: Collection[str]) -> Iterator[Finding]:
    """With nothing to compare them with. `vouched` are those that a model in memory had too."""
    matrices = tensors.keys() - packed_keys(tensors)
    matrices = {key for key in matrices if key.endswith("weight") or key in (weights or ()) and "bias" not in key}
    large = [
        key for key, s in tensors.items() if key in matrices and is_matrix(s) and _LARGE < (s.peak or 0) < math.inf
    ]
    absurd = [key for key in large if (tensors[key].peak or 0) > _ABSURD and key not in vouched]
    problem = "have values above {:,.0f}, far beyond those of a trained matrix. Likely a run that diverged."
    yield from tensor_finding("blown-up", absurd, tensors, problem.format(_ABSURD), _FP16_FIX)
    large = [key for key in large if key not in absurd]
    yield from tensor_finding("blown-up", large, tensors, problem.format(_LARGE), _MEANT, "warning")


def _never_zero(key: str, scanned: Scanned) -> bool:
    is_weight = key.endswith("weight") or (len(scanned.tensor.shape) == 3 and "bias" not in key)
    is_large = scanned.tensor.numel >= _SMALLEST_MATRIX or other_lora_half(key) is not None
    return is_weight and is_large and not may_start_at_zero(key)


def blew_up(scanned: Scanned, before: float) -> bool:
    return is_matrix(scanned) and scanned.finite and (scanned.peak or 0) > max(BLOW_UP_FACTOR * before, _BLOW_UP_FLOOR)


def report_drift(tensors: Tensors, origin: str, blown: list[str], unmoved: list[str]) -> Iterator[Finding]:
    largest = max((tensors[key].peak or 0 for key in blown), default=0)
    problem = f"grew to over {BLOW_UP_FACTOR} times their size in {origin} (up to {largest:.3g}). The run diverged."
    yield from tensor_finding("blown-up", blown, tensors, problem, f"{_FP16_FIX} Otherwise lower the learning rate.")
    # Two indices mean an expert inside a layer, and no token may have chosen it.
    unmoved = [key for key in unmoved if is_matrix(tensors[key]) and len(re.findall(r"\.\d+(?=\.)", key)) < 2]
    problem = f"are trainable but identical to {origin}. No gradient reached them, or their updates rounded away."
    yield from tensor_finding("never-moved", unmoved, tensors, problem, "Freeze them if they are unused.", "warning")


def report_frozen_changes(tensors: Tensors, origin: str, keys: list[str], vouched: bool) -> Iterator[Finding]:
    """`vouched`: the model in memory had these values too, so the save is not at fault."""
    problem = f"are frozen but differ from {origin}. Something wrote to them"
    if vouched:
        return tensor_finding(
            "frozen-changed", keys, tensors, f"{problem}, as a moving average does.", _MEANT, "warning"
        )
    return tensor_finding("frozen-changed", keys, tensors, f"{problem}, or the save is damaged.")


def matches(group: "KeyGroup", tensors: Tensors, fingerprints: Fingerprints, loaded: bool = False) -> bool | None:
    """Whether the saved values are those of the fingerprints; None if saving (or loading) may have changed them."""
    if any(name not in fingerprints for name in group.names):
        return None
    stored, live = [tensors[key] for key in group.keys], [fingerprints[name] for name in group.names]
    # Saving in fp32 loses nothing. An engine that loads into another dtype may take its masters' finer values.
    rounded = any(item.tensor.dtype not in (live[0].dtype, None if loaded else "F32") for item in stored)
    sums = [scanned.sums for scanned in stored if scanned.sums is not None]
    if rounded or len(sums) < len(stored):
        return None
    if live[0].in_order and not group.reshaped:
        return all(each == live[0].sums for each in sums)
    return sum(each.plain for each in sums) == sum(fingerprint.sums.plain for fingerprint in live)


def matches_in_order(group: "KeyGroup", tensors: Tensors, fingerprints: Fingerprints) -> bool:
    """Likewise after loading, and with the order proved too: the saved parts, one after another, are the weight."""
    joined = sum((tensors[key].sums or BitSums() for key in group.keys), BitSums())
    return bool(matches(group, tensors, fingerprints, loaded=True)) and joined == fingerprints[group.names[0]].sums


def check_against_memory(now: Fingerprints, groups: list["KeyGroup"], tensors: Tensors) -> Iterator[Finding]:
    keys = (key for group in groups if matches(group, tensors, now) is False for key in group.keys)
    return tensor_finding("not-as-in-memory", keys, tensors, "differ from the model in memory, so the save is damaged.")


def check_against_start(start: StartingWeights, groups: list["KeyGroup"], tensors: Tensors) -> Iterator[Finding]:
    blown, changed, unmoved = [], [], []
    typical = sorted(fingerprint.peak for fingerprint in start.fingerprints.values())
    for group in (group for group in groups if all(name in start.fingerprints for name in group.names)):
        names = set(group.names)
        before = max(max(start.fingerprints[name].peak, start.peaks.get(name, 0)) for name in names)
        blown += [key for key in group.keys if blew_up(tensors[key], before or typical[len(typical) // 2])]
        same = matches(group, tensors, start.fingerprints)
        changed += group.keys if same is False and names <= start.frozen else []
        unmoved += group.keys if same and names <= start.should_have_moved else []
    yield from report_drift(tensors, "the start of training", blown, unmoved)
    yield from report_frozen_changes(tensors, "the start of training", changed, vouched=True)


def meant_in_run(start: Fingerprints, now: Fingerprints, groups: list["KeyGroup"], tensors: Tensors) -> Iterator[str]:
    """Zeros that the model in memory has too, and NaN or inf that it has had from the start."""
    for group in groups:
        first = start.get(group.names[0])
        for key in group.keys:
            peak = tensors[key].peak
            was_so = first is not None and (first.peak == peak or math.isnan(first.peak))
            if was_so or (peak == 0 and matches(group, tensors, now)):
                yield key
