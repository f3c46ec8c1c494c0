"""Saved keys and shapes, against the model that they are meant to fill."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from ..findings import Finding, Severity
from ..models.adapters import loads_as_nothing, other_lora_half
from ..text import some
from .bit_sums import SUMMABLE
from .layout import GO_BACK, Layout
from .scan import Scanned
from .stored import Damaged, read_json

if TYPE_CHECKING:
    from .expected_weights import ExpectedWeights, KeyGroup

Tensors = dict[str, Scanned]

_WRAPPER = re.compile(r"(^|\.)(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_UNGATHERED = "Likely saved from one rank's shard, as save_pretrained() does under ZeRO-3 or FSDP."
# Other methods may quantize plain weights as they load them.
_PACKING_METHODS = ("bitsandbytes", "gptq", "awq", "aqlm", "fp8", "mxfp4")
_MIXED = "Likely two saves mixed."
_GATHER_FIRST = "Save with trainer.save_model() on every rank; under ZeRO-3, stage3_gather_16bit_weights_on_model_save."


def tensor_finding(
    code: str, keys: Iterable[str], tensors: Tensors, problem: str, fix: str = GO_BACK, severity: Severity = "error"
) -> Iterator[Finding]:
    """One finding for all the tensors with one problem, or none if there are none."""
    listed = list(keys)
    if listed:
        file = str(tensors[listed[0]].tensor.path) if listed[0] in tensors else None
        yield Finding(code, severity, f"{len(listed)} tensor(s) ({some(listed)}) {problem}", fix, file)


def packed_keys(tensors: Tensors) -> set[str]:
    """Quantized weights, known by the scales beside them. Their shapes and their bits are not those of numbers."""
    owners = (re.sub(r"(?<=weight)[._](absmax|scale|quant_state).*|(?<=weight)_packed$", "", key) for key in tensors)
    return {owner for owner, key in zip(owners, tensors, strict=True) if owner != key}


def check_keys(layout: Layout, tensors: Tensors) -> Iterator[Finding]:
    """What can be told without knowing the model."""
    if not tensors:
        problem = f"{layout.weights[0].name} holds no tensors. Likely a ZeRO-3 save without the 16-bit gather."
        yield Finding("empty-adapter" if layout.is_adapter else "no-weights", "error", problem, _GATHER_FIRST)
    if layout.weight_map is not None:
        homes = {key: scanned.tensor.path for key, scanned in tensors.items()}
        astray = [key for key, file in layout.weight_map.items() if homes.get(key) != layout.folder / file]
        yield from tensor_finding("bad-index", astray, tensors, f"are not in the shard that the index names. {_MIXED}")
        unlisted = [key for key in tensors if key not in layout.weight_map]
        yield from tensor_finding("bad-index", unlisted, tensors, f"are missing from the index. {_MIXED}")
    if layout.is_adapter or (layout.folder / "config.json").exists():
        yield from _wrapped((key for key in tensors if _WRAPPER.search(key)), tensors)
    if layout.is_adapter:
        yield from _check_lora(tensors)


def check_adapter_keys(tensors: Tensors, vouched: Collection[str]) -> Iterator[Finding]:
    """A model of one's own may have such names, so those that it vouched for are only a warning."""
    dead = [key for key in tensors if loads_as_nothing(key) and not _WRAPPER.search(key)]
    problem = "have names that PeftModel.from_pretrained passes over, so the adapter would do nothing."
    fix = "Each key is base_model.model.<module>.lora_A.weight. Rename them, or save the PeftModel, wrapped only once."
    return tensor_finding(
        "wrapper-prefix", dead, tensors, problem, fix, "warning" if {*dead} <= {*vouched} else "error"
    )


def check_quantization(folder: Path, tensors: Tensors) -> Iterator[Finding]:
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
    empty = [key for key, scanned in tensors.items() if scanned.tensor.shape == (0,)]
    if expected is not None and not expected.is_adapter:
        filling = (group for group in expected.groups(empty) if all(expected.shapes[group.names[0]]))
        empty = [key for group in filling for key in group.keys]
    yield from tensor_finding("empty-tensor", empty, tensors, f"have shape [0]. {_UNGATHERED}", _GATHER_FIRST)


def _wrapped(keys: Iterable[str], tensors: Tensors) -> Iterator[Finding]:
    problem = "carry a wrapper's prefix, so loading would skip them and leave random weights."
    return tensor_finding("wrapper-prefix", keys, tensors, problem, "Strip the prefix, or save the unwrapped model.")


def _check_lora(tensors: Tensors) -> Iterator[Finding]:
    halves = {key: other for key in tensors if (other := other_lora_half(key))}
    alone = [key for key, other in halves.items() if other not in tensors]
    yield from tensor_finding("missing-keys", alone, tensors, "lack the other half of their LoRA pair.")
    flat = [key for key in halves if len(tensors[key].tensor.shape) < 2 and tensors[key].tensor.numel]
    yield from tensor_finding("wrong-shape", flat, tensors, f"are flattened. {_UNGATHERED}", _GATHER_FIRST)


def check_against(expected: "ExpectedWeights", groups: list["KeyGroup"], tensors: Tensors) -> Iterator[Finding]:
    misfits: dict[tuple[str, str, str], list[KeyGroup]] = {}
    for group in (group for group in groups if not _fits(group, expected, tensors)):
        misfits.setdefault(_misfit(group, expected, tensors), []).append(group)
    for (code, problem, fix), members in misfits.items():
        key, name = members[0].keys[0], members[0].names[0]
        example = f"{key} is {list(tensors[key].tensor.shape)}, and {name} is to be {list(expected.shapes[name])}"
        yield from tensor_finding(code, (group.keys[0] for group in members), tensors, f"{problem}: {example}.", fix)

    filled = {expected.first_name[name] for group in groups for name in group.names}
    wanted = (name for name in dict.fromkeys(expected.first_name.values()) if name not in filled)
    missing = [name for name in wanted if not any(re.search(pattern, name) for pattern in expected.optional)]
    used = {key for group in groups for key in group.keys}
    unused = [key for key in tensors if key not in used]
    prefixed = [key for key in unused if key.partition(".")[2] in missing and not _WRAPPER.search(key)]
    yield from _wrapped(prefixed, tensors)
    if not prefixed and not any(_WRAPPER.search(key) for key in unused):
        likely = f"The save has other keys, such as {unused[0]}." if unused else "Likely a save without frozen weights."
        fix = "Save the whole model again, or copy these tensors from the base model."
        yield from tensor_finding("missing-keys", missing, tensors, f"are missing, and would be random. {likely}", fix)

    outline = {re.sub(r"\d+", "#", name) for name in expected.shapes}
    surplus = [key for key in unused if re.sub(r"\d+", "#", key) in outline]
    surplus = [key for key in surplus if not any(re.search(pattern, key) for pattern in expected.harmless)]
    problem = "belong to layers that config.json does not have, and would be dropped."
    yield from tensor_finding("extra-keys", surplus, tensors, problem, "Check the depth in config.json.", "warning")
    yield from _check_ties(expected, groups, tensors)


def _fits(group: "KeyGroup", expected: "ExpectedWeights", tensors: Tensors) -> bool:
    stored = [tensors[key].tensor for key in group.keys]
    if any(tensor.shape == (0,) for tensor in stored):
        return True  # check_empty reports it
    if not group.reshaped:
        return all(tensor.shape == expected.shapes[group.names[0]] for tensor in stored)
    flattened = len(expected.shapes[group.names[0]]) > 2 and any(len(tensor.shape) == 1 for tensor in stored)
    wanted = sum(math.prod(expected.shapes[name]) for name in group.names)
    return not flattened and sum(tensor.numel for tensor in stored) == wanted


def _misfit(group: "KeyGroup", expected: "ExpectedWeights", tensors: Tensors) -> tuple[str, str, str]:
    """Its code, its problem and its fix."""
    shape, wanted = tensors[group.keys[0]].tensor.shape, expected.shapes[group.names[0]]
    if len(shape) == 1 and len(wanted) > 1:
        return "wrong-shape", "are flattened, as one rank's FSDP shard is", _GATHER_FIRST
    if wanted and wanted[0] in expected.vocabulary_sizes and shape[1:] == wanted[1:]:
        return "vocabulary", "have another vocabulary size than config.json", "Correct vocab_size there."
    return "wrong-shape", "do not fit the model, or some of their parts are missing", "Check config.json."


def _check_ties(expected: "ExpectedWeights", groups: list["KeyGroup"], tensors: Tensors) -> Iterator[Finding]:
    first: dict[str, Scanned] = {}
    differing = []
    for group in (group for group in groups if not group.reshaped):
        this = tensors[group.keys[0]]
        that = first.setdefault(expected.first_name[group.names[0]], this)
        comparable = this.tensor.dtype == that.tensor.dtype and this.tensor.in_order and that.tensor.in_order
        if comparable and this.digest != that.digest:
            differing.append(group.keys[0])
    problem = "differ from the weight that config.json ties them to, so loading may discard one of the two."
    fix = 'If they were trained apart, set "tie_word_embeddings": false in config.json.'
    yield from tensor_finding("tied-differs", differing, tensors, problem, fix)


def check_tokenizer(folder: Path, expected: "ExpectedWeights") -> Iterator[Finding]:
    rows = max(expected.vocabulary_sizes, default=0)
    try:
        tokenizer = read_json(folder / "tokenizer.json")
        tokens = max([len(tokenizer["model"]["vocab"]), *(token["id"] + 1 for token in tokenizer["added_tokens"])])
    except (Damaged, OSError, KeyError, TypeError):
        return
    if 0 < rows < tokens:
        message = f"The tokenizer has {tokens:,} tokens and the embedding {rows:,} rows; the rest cannot be used."
        fix = "Call model.resize_token_embeddings(len(tokenizer)) before training."
        yield Finding("vocabulary", "warning", message, fix, str(folder / "tokenizer.json"))
