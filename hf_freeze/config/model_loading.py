"""How a command loads its model: the dtype, the attention, the quantizer, the adapter and the framework's own casts."""

import re
from dataclasses import dataclass

from ..findings import FreezeError
from .frameworks import ALL_LINEAR, FRAMEWORKS, Framework
from .frameworks.framework import Upcasts
from .parsing import dtype_name
from .values import number
from .words import OFF_WORDS, FlagReader

_ATTENTION_BY_WORD: dict[str | None, str] = {
    word: value
    for framework in FRAMEWORKS.values()
    for (setting, value), word in framework.words.items()
    if setting == "attn_implementation"
}
_SIGN_OF_A_PATTERN = re.compile(r"[\\\[(|*+?$^]")


@dataclass(frozen=True)
class Loading:
    """How the model is loaded and wrapped, up to the moment at which Trainer gets it."""

    dtype: str | None = None
    attention: str | None = None
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] | str = ()  # a text is a regular expression, as in peft
    lora_dropout: float = 0
    saved_modules: tuple[str, ...] = ()  # that train whole beside the adapter
    bits: int | None = None  # of bitsandbytes
    double_quant: bool = False
    packs_into_floats: bool = False  # only then can an engine shard 4-bit weights
    onto_gpu: str = "never"  # see `Framework.loads_onto_gpu`
    upcasts: Upcasts = "nothing"


def method_of(given: FlagReader) -> str:
    """Return how the command trains: "full", "lora", or a framework's word for another method."""
    named = given.text("method")
    if named:
        return {"qlora": "lora", "none": "full"}.get(named.lower(), named.lower())
    has_lora_flags = any(name in given for name in ("lora_rank", "lora_targets", "lora_alpha"))
    return "lora" if given.is_on("use_peft", default=has_lora_flags) else "full"


def read_loading(given: FlagReader, framework: Framework, needs_rank: bool) -> Loading:
    """Return how the model is loaded. `given` includes the framework's defaults."""
    rank, targets = _lora_rank_and_targets(given, needs_rank)
    attention = _attention(given)
    dtype, upcasts = framework.dtypes(given, method_of(given), attention)
    bits = _quantization_bits(given)
    chooses_storage = framework.spelling("bnb_4bit_quant_storage") is None
    return Loading(
        dtype=dtype,
        attention=attention,
        lora_rank=rank,
        lora_targets=targets,
        lora_dropout=min(1, max(0, number(given.text("lora_dropout")) or 0)) if rank else 0,
        saved_modules=given.names("modules_to_save") if rank else (),
        bits=bits,
        double_quant=given.is_on("bnb_4bit_use_double_quant"),
        packs_into_floats=bits == 4
        and (chooses_storage or "float" in dtype_name(given.text("bnb_4bit_quant_storage"))),
        onto_gpu=framework.loads_onto_gpu,
        upcasts=upcasts,
    )


def _lora_rank_and_targets(given: FlagReader, needs_rank: bool) -> tuple[int | None, tuple[str, ...] | str]:
    """Return LoRA's rank and target modules, or (None, ()) if the run has no adapter."""
    rank = given.count("lora_rank")
    targets = _lora_targets(given)
    if method_of(given) != "lora":
        return None, ()
    if rank is None and needs_rank:
        raise FreezeError("To plan a LoRA run, give --lora_rank.")
    return rank or 1, targets


def _lora_targets(given: FlagReader) -> tuple[str, ...] | str:
    """Return the names of LoRA's target modules, or a regular expression for their whole paths."""
    pattern = given.text("target_regex")
    if pattern:
        return pattern
    words = given.words("lora_targets")
    if given.is_on("lora_target_linear") or words == ["all"]:
        return ALL_LINEAR
    if is_pattern(words):
        return words[0]
    return given.names("lora_targets")


def is_pattern(words: list[str]) -> bool:
    """Whether LoRA's targets are one regular expression, and not names."""
    return len(words) == 1 and bool(_SIGN_OF_A_PATTERN.search(words[0]))


def _quantization_bits(given: FlagReader) -> int | None:
    """Return the bits that the weights are quantized to, or None. A later flag overrides an earlier one."""
    bits = 4 if given.text("method") == "qlora" else None
    bits_by_switch = {"load_in_4bit": 4, "load_in_8bit": 8}
    for name in given.spelling:
        if name == "bits":
            is_unquantized = str(given.text(name)).lower() in (*OFF_WORDS, "16", "32")
            bits = None if is_unquantized else given.count(name)
        elif name in bits_by_switch:
            if given.is_on(name):
                bits = bits_by_switch[name]
            elif bits == bits_by_switch[name]:
                bits = None
    return bits


def _attention(given: FlagReader) -> str | None:
    """Return transformers' name for the attention that is asked for, or None for its default."""
    if given.is_on("flash_attention"):
        return "flash_attention_2"
    name = given.text("attn_implementation")
    if name in (None, "auto"):
        return None
    return _ATTENTION_BY_WORD.get(name, name)
