"""Checking a save's keys and shapes, by themselves and against the model that they are meant to fill."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...findings import Finding, Severity
from ...models.adapters import is_ignored_on_load, other_lora_half
from ...text import some
from ..files.folder_layout import GO_BACK, Layout
from ..files.stored_tensors import Damaged, read_json
from .bit_sums import SUMMABLE
from .tensor_pass import Scanned

if TYPE_CHECKING:
    from ..files.key_map import KeyGroup
    from .expected_weights import ExpectedWeights

Tensors = dict[str, Scanned]

# What follows "weight" in the key of a quantized weight's scales, state or packed bits.
_QUANTIZATION_SUFFIX = re.compile(r"(?<=weight)[._](absmax|scale|quant_state).*|(?<=weight)_packed$")
# What torch.compile, FSDP and activation checkpointing add to a name, at its start or after any dot.
_WRAPPER = re.compile(r"(^|\.)(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_UNGATHERED = "Likely saved from one rank's shard, as save_pretrained() does under ZeRO-3 or FSDP."
# Other methods may quantize plain weights as they load them.
_PACKING_METHODS = ("bitsandbytes", "gptq", "awq", "aqlm", "fp8", "mxfp4")
_MIXED = "Likely two saves mixed."
_GATHER_FIRST = "Save with trainer.save_model() on every rank; under ZeRO-3, stage3_gather_16bit_weights_on_model_save."


def tensor_finding(
    code: str, keys: Iterable[str], tensors: Tensors, problem: str, fix: str = GO_BACK, severity: Severity = "error"
) -> Iterator[Finding]:
    """Yield one finding for all the tensors that have one problem, or nothing if `keys` is empty."""
    listed = list(keys)
    if not listed:
        return
    file = None
    if listed[0] in tensors:
        file = str(tensors[listed[0]].tensor.path)
    yield Finding(code, severity, f"{len(listed)} tensor(s) ({some(listed)}) {problem}", fix, file)


def without_first_part(key: str) -> str:
    """Return "layers.0.weight" for "model.layers.0.weight"."""
    return key.partition(".")[2]


def keys_of(groups: Iterable["KeyGroup"]) -> list[str]:
    """Return the keys of all the groups, in order."""
    keys = []
    for group in groups:
        keys += group.keys
    return keys


def packed_keys(tensors: Tensors) -> set[str]:
    """Return the keys of quantized weights, known by the scales beside them. Their shapes and bits are packed."""
    packed = set()
    for key in tensors:
        weight_key = _QUANTIZATION_SUFFIX.sub("", key)
        if weight_key != key:
            packed.add(weight_key)
    return packed


def check_keys(layout: Layout, tensors: Tensors) -> Iterator[Finding]:
    """Report what is wrong with the keys, as far as can be told without knowing the model."""
    if not tensors:
        code = "empty-adapter" if layout.is_adapter else "no-weights"
        problem = f"{layout.weights[0].name} holds no tensors. Likely a ZeRO-3 save without the 16-bit gather."
        yield Finding(code, "error", problem, _GATHER_FIRST)
    if layout.weight_map is not None:
        yield from _check_index(layout.folder, layout.weight_map, tensors)
    if layout.is_adapter or (layout.folder / "config.json").exists():
        wrapped = [key for key in tensors if _WRAPPER.search(key)]
        yield from _report_wrapper_prefix(wrapped, tensors)
    if layout.is_adapter:
        yield from _check_lora_pairs(tensors)


def _check_index(folder: Path, weight_map: dict[str, str], tensors: Tensors) -> Iterator[Finding]:
    """Report the keys on which the index and the shards disagree."""
    misplaced = []
    for key, file in weight_map.items():
        if key not in tensors or tensors[key].tensor.path != folder / file:
            misplaced.append(key)
    yield from tensor_finding("bad-index", misplaced, tensors, f"are not in the shard that the index names. {_MIXED}")
    unlisted = [key for key in tensors if key not in weight_map]
    yield from tensor_finding("bad-index", unlisted, tensors, f"are missing from the index. {_MIXED}")


def check_adapter_keys(tensors: Tensors, vouched: Collection[str]) -> Iterator[Finding]:
    """Report adapter keys that PEFT would ignore on loading.

    `vouched` are the keys that the model in memory had too. If all ignored keys are among them, it is only a warning.
    """
    ignored = [key for key in tensors if is_ignored_on_load(key) and not _WRAPPER.search(key)]
    severity: Severity = "error"
    if all(key in vouched for key in ignored):
        severity = "warning"  # a model of one's own may have such names
    problem = "have names that PeftModel.from_pretrained passes over, so the adapter would do nothing."
    fix = "Each key is base_model.model.<module>.lora_A.weight. Rename them, or save the PeftModel, wrapped only once."
    return tensor_finding("wrapper-prefix", ignored, tensors, problem, fix, severity)


def check_quantization(folder: Path, tensors: Tensors) -> Iterator[Finding]:
    """Report a config.json that says the weights are quantized, when they are plain floats."""
    try:
        method = read_json(folder / "config.json")["quantization_config"]["quant_method"]
    except (Damaged, OSError, KeyError, TypeError):
        return
    is_plain = all(item.tensor.dtype in SUMMABLE for item in tensors.values() if len(item.tensor.shape) > 1)
    if method in _PACKING_METHODS and tensors and is_plain and not packed_keys(tensors):
        message = f"config.json says that the weights are quantized by {method}, and they are plain. Likely a merge."
        fix = "Delete quantization_config from config.json."
        yield Finding("not-quantized", "error", message, fix, str(folder / "config.json"))


def check_empty(tensors: Tensors, expected: "ExpectedWeights | None") -> Iterator[Finding]:
    """Report tensors of shape [0], which is how an ungathered ZeRO-3 or FSDP weight is saved."""
    empty = [key for key, scanned in tensors.items() if scanned.tensor.shape == (0,)]
    if expected is not None and not expected.is_adapter:
        # An empty tensor is harmless if the model does not load it, or if its weight is empty by design.
        groups = [group for group in expected.groups(empty) if 0 not in expected.shapes[group.names[0]]]
        empty = keys_of(groups)
    yield from tensor_finding("empty-tensor", empty, tensors, f"have shape [0]. {_UNGATHERED}", _GATHER_FIRST)


def _report_wrapper_prefix(keys: list[str], tensors: Tensors) -> Iterator[Finding]:
    problem = "carry a wrapper's prefix, so loading would skip them and leave random weights."
    return tensor_finding("wrapper-prefix", keys, tensors, problem, "Strip the prefix, or save the unwrapped model.")


def _check_lora_pairs(tensors: Tensors) -> Iterator[Finding]:
    """Report LoRA matrices that lack their partner, or are flattened."""
    alone, flattened = [], []
    for key, scanned in tensors.items():
        partner = other_lora_half(key)
        if not partner:
            continue
        if partner not in tensors:
            alone.append(key)
        if len(scanned.tensor.shape) < 2 and scanned.tensor.numel:
            flattened.append(key)
    yield from tensor_finding("missing-keys", alone, tensors, "lack the other half of their LoRA pair.")
    yield from tensor_finding("wrong-shape", flattened, tensors, f"are flattened. {_UNGATHERED}", _GATHER_FIRST)


def check_against(expected: "ExpectedWeights", groups: list["KeyGroup"], tensors: Tensors) -> Iterator[Finding]:
    """Report wrong shapes, missing weights, extra layers, and tied weights that differ."""
    used = set(keys_of(groups))
    unused = [key for key in tensors if key not in used]
    yield from _check_shapes(expected, groups, tensors)
    yield from _report_missing(_missing_names(expected, groups), unused, tensors)
    yield from _check_extra_layers(expected, unused, tensors)
    yield from _check_ties(expected, groups, tensors)


class _Misfit(NamedTuple):
    """One way in which saved shapes can be wrong."""

    code: str
    problem: str
    fix: str


def _check_shapes(expected: "ExpectedWeights", groups: list["KeyGroup"], tensors: Tensors) -> Iterator[Finding]:
    """Yield one finding, with an example, for each way in which shapes are wrong."""
    groups_by_misfit: dict[_Misfit, list[KeyGroup]] = {}
    for group in groups:
        if not _fits(group, expected, tensors):
            misfit = _diagnose(group, expected, tensors)
            groups_by_misfit.setdefault(misfit, []).append(group)
    for misfit, members in groups_by_misfit.items():
        keys = [group.keys[0] for group in members]
        key, name = keys[0], members[0].names[0]
        example = f"{key} is {list(tensors[key].tensor.shape)}, and {name} is to be {list(expected.shapes[name])}"
        yield from tensor_finding(misfit.code, keys, tensors, f"{misfit.problem}: {example}.", misfit.fix)


def _fits(group: "KeyGroup", expected: "ExpectedWeights", tensors: Tensors) -> bool:
    """Return whether a group's tensors have their weight's shape or, if the loader reshapes them, its size."""
    stored = [tensors[key].tensor for key in group.keys]
    wanted_shape = expected.shapes[group.names[0]]
    if any(tensor.shape == (0,) for tensor in stored):
        return True  # check_empty reports it
    if not group.reshaped:
        return all(tensor.shape == wanted_shape for tensor in stored)
    if len(wanted_shape) > 2 and any(len(tensor.shape) == 1 for tensor in stored):
        return False  # flattened
    wanted_elements = sum(math.prod(expected.shapes[name]) for name in group.names)
    return sum(tensor.numel for tensor in stored) == wanted_elements


def _diagnose(group: "KeyGroup", expected: "ExpectedWeights", tensors: Tensors) -> _Misfit:
    """Return the likeliest reason why a group's shapes do not fit."""
    shape = tensors[group.keys[0]].tensor.shape
    wanted = expected.shapes[group.names[0]]
    if len(shape) == 1 and len(wanted) > 1:
        return _Misfit("wrong-shape", "are flattened, as one rank's FSDP shard is", _GATHER_FIRST)
    if wanted and wanted[0] in expected.vocabulary_sizes and shape[1:] == wanted[1:]:
        return _Misfit("vocabulary", "have another vocabulary size than config.json", "Correct vocab_size there.")
    return _Misfit("wrong-shape", "do not fit the model, or some of their parts are missing", "Check config.json.")


def _missing_names(expected: "ExpectedWeights", groups: list["KeyGroup"]) -> list[str]:
    """Return the required weights that no key fills. A tied weight may be filled under any of its names."""
    filled: set[str] = set()
    for group in groups:
        filled.update(expected.first_name[name] for name in group.names)
    distinct_names = dict.fromkeys(expected.first_name.values())
    return [name for name in distinct_names if name not in filled and not _matches_any(expected.optional, name)]


def _report_missing(missing: list[str], unused: list[str], tensors: Tensors) -> Iterator[Finding]:
    """Report missing weights, or the prefix that hides them among the `unused` keys."""
    prefixed = [key for key in unused if without_first_part(key) in missing and not _WRAPPER.search(key)]
    if prefixed:
        yield from _report_wrapper_prefix(prefixed, tensors)
        return
    if any(_WRAPPER.search(key) for key in unused):
        return  # check_keys reports the wrappers that we know by name
    hint = f"The save has other keys, such as {unused[0]}." if unused else "Likely a save without frozen weights."
    fix = "Save the whole model again, or copy these tensors from the base model."
    yield from tensor_finding("missing-keys", missing, tensors, f"are missing, and would be random. {hint}", fix)


def _check_extra_layers(expected: "ExpectedWeights", unused: list[str], tensors: Tensors) -> Iterator[Finding]:
    """Warn of unused keys that differ from a weight's name only in their numbers."""
    templates = {_mask_numbers(name) for name in expected.shapes}
    extra = [key for key in unused if _mask_numbers(key) in templates and not _matches_any(expected.harmless, key)]
    problem = "belong to layers that config.json does not have, and would be dropped."
    return tensor_finding("extra-keys", extra, tensors, problem, "Check the depth in config.json.", "warning")


def _mask_numbers(name: str) -> str:
    """Return "layers.#.weight" for "layers.12.weight"."""
    return re.sub(r"\d+", "#", name)


def _matches_any(patterns: list[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _check_ties(expected: "ExpectedWeights", groups: list["KeyGroup"], tensors: Tensors) -> Iterator[Finding]:
    """Report tied weights that are saved under several names with different values."""
    first_copies: dict[str, Scanned] = {}
    differing = []
    for group in groups:
        if group.reshaped or group.names[0] in expected.heads_that_files_untie:
            continue
        copy = tensors[group.keys[0]]
        first = first_copies.setdefault(expected.first_name[group.names[0]], copy)
        comparable = copy.tensor.dtype == first.tensor.dtype and copy.tensor.in_order and first.tensor.in_order
        if comparable and copy.digest != first.digest:
            differing.append(group.keys[0])
    problem = "differ from the weight that config.json ties them to, so loading may discard one of the two."
    fix = 'If they were trained apart, set "tie_word_embeddings": false in config.json.'
    yield from tensor_finding("tied-differs", differing, tensors, problem, fix)


def check_tokenizer(folder: Path, expected: "ExpectedWeights") -> Iterator[Finding]:
    """Warn if the saved tokenizer has more tokens than the embedding has rows."""
    rows = max(expected.vocabulary_sizes, default=0)
    try:
        tokenizer = read_json(folder / "tokenizer.json")
        tokens = len(tokenizer["model"]["vocab"])
        for added in tokenizer["added_tokens"]:
            tokens = max(tokens, added["id"] + 1)
    except (Damaged, OSError, KeyError, TypeError):
        return
    if 0 < rows < tokens:
        message = f"The tokenizer has {tokens:,} tokens and the embedding {rows:,} rows; the rest cannot be used."
        fix = "Call model.resize_token_embeddings(len(tokenizer)) before training."
        yield Finding("vocabulary", "warning", message, fix, str(folder / "tokenizer.json"))
