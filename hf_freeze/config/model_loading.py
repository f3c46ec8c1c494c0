"""How a command loads its model: the dtype, the attention, the quantizer, the adapter and the framework's own casts."""

import re
from dataclasses import dataclass
from typing import Literal

from ..findings import FreezeError
from .frameworks import ALL_LINEAR, AXOLOTL, LLAMA_FACTORY, Framework
from .words import OFF_WORDS, FlagReader

_ATTENTION_ALIASES = {
    "auto": None,
    **{word: value for (setting, value), word in LLAMA_FACTORY.words.items() if setting == "attn_implementation"},
}
_SIGN_OF_A_PATTERN = re.compile(r"[\\\[(|*+?$^]")


@dataclass(frozen=True)
class Loading:
    """How the model is loaded and wrapped, up to the moment at which Trainer gets it."""

    dtype: str | None = None
    attention: str | None = None
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] | str = ()  # a text is a regular expression, as in peft
    bits: int | None = None  # of bitsandbytes
    double_quant: bool = False
    onto_gpu: str = "never"  # see `Framework.loads_onto_gpu`
    # What the framework casts to fp32 after loading. For "everything", `dtype` is float32 too.
    upcasts: Literal["nothing", "everything", "embeddings", "embeddings for a moment"] = "nothing"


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
    dtype = given.text("dtype")
    upcasts = Loading.upcasts
    if framework is LLAMA_FACTORY:
        casts_everything = method_of(given) == "full" and not given.is_on("pure_bf16")
        dtype, upcasts = ("float32", "everything") if casts_everything else ("auto", "nothing")
    if framework is AXOLOTL:
        dtype = _dtype_in_axolotl(given)
        casts_back = rank is not None or attention not in (None, "sdpa", "eager")
        upcasts = "embeddings for a moment" if casts_back else "embeddings"
    return Loading(
        dtype=dtype,
        attention=attention,
        lora_rank=rank,
        lora_targets=targets,
        bits=_quantization_bits(given),
        double_quant=given.is_on("bnb_4bit_use_double_quant"),
        onto_gpu=framework.loads_onto_gpu,
        upcasts=upcasts,
    )


def _dtype_in_axolotl(given: FlagReader) -> str:
    if given.is_on("bf16") or given.is_on("bfloat16"):
        return "bfloat16"
    if given.is_on("fp16") or given.is_on("float16") or given.is_on("load_in_8bit"):
        return "float16"
    return "float32"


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
    if name is None:
        return None
    return _ATTENTION_ALIASES.get(name, name)
