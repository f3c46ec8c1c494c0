"""Reading a training command that is written for Trainer, TRL, LLaMA-Factory, ms-swift or axolotl."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..findings import FreezeError
from .flag_names import LENGTHS, NAMES, NOT_MODELLED, ONLY_IN_TRL, WITHOUT_BEARING, our_name
from .parsing import positive_int, split_names, switch
from .settings import DEFAULTS, known_arguments

Flags = Mapping[str, list[str]]  # each flag's name and the words after it, as `split_flags` gives them

_OFF_WORDS = ("false", "none", "null", "no", "0", "off")
_TRL_DEFAULTS = {"dtype": "float32", "bf16": "true", "gradient_checkpointing": "true", "chunked_loss": "true"}
_ATTENTION_ALIASES = {"disabled": "eager", "auto": None, "fa2": "flash_attention_2"}


@dataclass(frozen=True)
class Loading:
    """How the model is loaded and wrapped."""

    dtype: str | None = None
    attention: str | None = None
    lora_rank: int | None = None
    lora_targets: tuple[str, ...] = ()
    bits: int | None = None  # of bitsandbytes
    double_quant: bool = False


@dataclass
class Command:
    """What a training command asks for, whichever framework it was written for."""

    model: str | None = None
    lengths: dict[str, int] = field(default_factory=dict)  # the longest sequence, by the flag that gave it
    loading: Loading = Loading()
    arguments: dict[str, Any] = field(default_factory=dict)  # Trainer's, with those that the framework implies
    freezing: dict[str, Any] = field(default_factory=dict)  # what the framework does by itself, as our options
    gpus: int | None = None
    ranks_per_machine: int | None = None
    padded: bool = True
    chunked_loss: bool = False
    not_modelled: list[str] = field(default_factory=list)  # what changes memory in ways that the planner does not know
    unread: list[str] = field(default_factory=list)  # flags that we do not know


def as_flags(values: Mapping[Any, Any]) -> dict[str, list[str]]:
    """Convert a job's file, or keywords, to the flags that would be typed for them. Empty values are left out."""
    flags = {}
    for key, value in values.items():
        if value is None or value in ([], ()):
            continue
        items = value if isinstance(value, (list, tuple)) else [value]
        flags[str(key).replace("-", "_")] = [_as_word(item) for item in items]
    return flags


def _as_word(value: object) -> str:
    """Write a value as on a command line: a dict as JSON, and an enum as its value."""
    if isinstance(value, Mapping):
        return json.dumps(value, default=str)
    return str(getattr(value, "value", value))


def as_words(flags: Flags) -> list[str]:
    """Convert flags to the words of a command line."""
    words = []
    for name, values in flags.items():
        if len(values) == 1:
            words.append(f"--{name}={values[0]}")
        else:
            words += [f"--{name}", *values]
    return words


class _FlagReader:
    """Parses a command's flags, looked up by our name for each. Of two spellings of one flag, the later wins."""

    def __init__(self, flags: Flags) -> None:
        self.flags = flags
        self.spelling = {our_name(name): name for name in flags}

    def __contains__(self, name: str) -> bool:
        return name in self.spelling

    def text(self, name: str, default: str | None = None) -> str | None:
        """Return the flag's first value, or the default if the flag is absent."""
        if name not in self:
            return default
        return self._required_values(name)[0]

    def count(self, name: str) -> int | None:
        """Return the flag's value as a whole number above 0, or None if the flag is absent."""
        if name not in self:
            return None
        return positive_int(self.text(name), self.as_typed(name))

    def names(self, name: str) -> tuple[str, ...]:
        """Return all the names that the flag lists, with commas or spaces between them."""
        if name not in self:
            return ()
        return split_names(self._required_values(name), self.as_typed(name))

    def is_on(self, name: str, default: bool = False) -> bool:
        """Return the value of a true-or-false flag. With no value after it, it is on."""
        if name not in self:
            return default
        values = self.flags[self.spelling[name]]
        return not values or switch(values[0], self.as_typed(name))

    def as_typed(self, name: str) -> str:
        """Return the flag as the user spelt it, for a message."""
        return f"--{self.spelling[name]}"

    def _required_values(self, name: str) -> list[str]:
        """Return the words after the flag, and raise if there are none."""
        values = self.flags[self.spelling[name]]
        if not values:
            raise FreezeError(f"{self.as_typed(name)} needs a value.")
        return values


def read_command(flags: Flags, needs_rank: bool = True) -> Command:
    """Parse a training command's flags into a Command: its model, adapter, GPUs and Trainer arguments.

    A LoRA run that names no rank raises FreezeError. With `needs_rank=False`, for callers that only ask whether
    there is an adapter, it gets rank 1 instead.
    """
    flags = {**flags, **_model_init_flags(flags)}  # in TRL, model_init_kwargs wins over the flags
    given = _FlagReader(flags)
    command = Command(model=given.text("model"))
    for name in LENGTHS:
        length = given.count(name)
        if length is not None:
            command.lengths[name] = length
    command.arguments = trainer_arguments(flags)
    method = _read_method(given, command)
    command.loading = _read_loading(given, method, command, needs_rank)
    _read_gpu_counts(given, command)
    command.padded = given.is_on("padded", default=not _packs_samples(flags))
    command.chunked_loss = given.is_on("chunked_loss")
    _note_what_is_not_understood(given, command)
    return command


def is_trl_command(flags: Flags) -> bool:
    """Whether the flags look written for one of TRL's trainers."""
    names = flags.keys()
    if names & ONLY_IN_TRL or flags.get("loss_type") in (["nll"], ["dft"], ["chunked_nll"]):
        return True
    if names & {"base_model", "block_size"}:  # axolotl's, and those of transformers' example scripts
        return False
    names_a_dataset = bool(names & {"dataset_name", "datasets"})
    has_a_trl_setting = bool(names & {"max_length", "packing", "use_peft", "lora_r", "beta"})
    return names_a_dataset and has_a_trl_setting


def framework_defaults(flags: Flags, also_given: Collection[str] = ()) -> Flags:
    """Return, as flags, the defaults that TRL would apply to this command where they differ from Trainer's.

    A setting that is in `flags`, or named in `also_given`, is left out. Any other framework's command gets none.
    """
    if not is_trl_command(flags):
        return {}
    already_set = {our_name(name).removeprefix("no_") for name in (*flags, *also_given)}
    if flags.get("fp16") in ([], ["true"], ["True"]) or "fp16" in also_given:
        already_set.add("bf16")
    if "activation_checkpointing" in already_set:
        already_set.add("gradient_checkpointing")
    return {name: [value] for name, value in _TRL_DEFAULTS.items() if name not in already_set}


def is_irrelevant_flag(name: str) -> bool:
    """Whether a framework's flag is known to change neither memory nor any lint rule."""
    return bool(WITHOUT_BEARING.search(name))


def trainer_arguments(flags: Flags) -> dict[str, Any]:
    """Return the values that the flags give for the arguments in DEFAULTS, under Trainer's names."""
    renamed = {our_name(name): values for name, values in flags.items()}
    # axolotl writes "bf16: auto" and "gradient_checkpointing: offload" to turn those on.
    for name in ("bf16", "gradient_checkpointing", "torch_compile"):
        if renamed.get(name) in (["auto"], ["offload"]):
            renamed[name] = ["true"]
    # It also turns FSDP on by its config alone.
    if "fsdp_version" in flags or ("base_model" in flags and "fsdp_config" in flags):
        renamed.setdefault("fsdp", ["full_shard"])
    return known_arguments(as_words(renamed))


def _model_init_flags(flags: Flags) -> Flags:
    """Return the entries of TRL's --model_init_kwargs as flags."""
    text = " ".join(flags.get("model_init_kwargs", ["{}"]))
    try:
        return as_flags(dict(json.loads(text)))
    except (ValueError, TypeError, RecursionError) as error:
        raise FreezeError("--model_init_kwargs takes a JSON object.") from error


def _read_method(given: _FlagReader, command: Command) -> str | None:
    """Return the fine-tuning method, such as "full" or "lora", and add to `command` what the framework implies."""
    is_llama_factory = "finetuning_type" in given.flags or ("stage" in given and "template" in given)
    is_swift = given.spelling.get("method") in ("train_type", "tuner_type")

    named_method = given.text("method", default="lora" if is_llama_factory else None)
    method = named_method.lower() if named_method else None
    if method not in (None, "full", "freeze", "lora", "qlora"):
        command.not_modelled.append(f"{given.as_typed('method')} {method}")

    if is_llama_factory or is_swift:
        command.arguments.setdefault("gradient_checkpointing", not given.is_on("disable_gradient_checkpointing"))
    if is_llama_factory:
        if given.is_on("pure_bf16"):
            command.arguments["bf16"] = True
        elif method != "lora":
            command.freezing["trainable_dtype"] = "float32"
    if method == "freeze":
        _read_freeze_method(given, command)
    return method


def _read_freeze_method(given: _FlagReader, command: Command) -> None:
    """Translate LLaMA-Factory's "freeze" method into FreezeTopN's options, in `command.freezing`.

    That method trains only the last --freeze_trainable_layers layers, and freezes the head too.
    """
    layers = str(given.text("freeze_trainable_layers", default="2"))
    if layers.startswith("-"):  # trains the first layers instead
        command.not_modelled.append(f"--freeze_trainable_layers {layers}")
        return
    command.freezing["n"] = -positive_int(layers, "--freeze_trainable_layers")  # -k: all but the last k
    command.freezing["also"] = ("lm_head",)


def _read_loading(given: _FlagReader, method: str | None, command: Command, needs_rank: bool) -> Loading:
    """Return how the model is loaded, and note in `command` a quantizer that the planner does not know."""
    rank, targets = _lora_rank_and_targets(given, method, needs_rank)

    bits = _quantization_bits(given, method)
    quantizer = given.text("quant_method", default="bnb")
    is_modelled = bits in (4, 8) and quantizer in ("bnb", "bitsandbytes")
    if bits and not is_modelled:
        command.not_modelled.append(f"{bits}-bit quantization by {quantizer}")

    return Loading(
        attention=_attention(given),
        dtype=given.text("dtype"),
        lora_rank=rank,
        lora_targets=targets,
        bits=bits,
        # The frameworks that name a method turn double quantization on by default.
        double_quant=given.is_on("bnb_4bit_use_double_quant", default=method is not None),
    )


def _lora_rank_and_targets(
    given: _FlagReader, method: str | None, needs_rank: bool
) -> tuple[int | None, tuple[str, ...]]:
    """Return LoRA's rank and target modules, or (None, ()) if the run has no adapter."""
    rank = given.count("lora_rank")
    targets = given.names("lora_targets")
    has_lora_flags = bool(rank or targets or "lora_alpha" in given)
    implies_lora = method in ("lora", "qlora") if method else has_lora_flags
    uses_lora = given.is_on("use_peft", default=implies_lora)

    is_axolotl = given.spelling.get("method") == "adapter"
    if uses_lora and method and not is_axolotl:  # LLaMA-Factory's and ms-swift's defaults
        rank = rank or 8
        targets = targets or ("all",)
    if uses_lora and rank is None and needs_rank:
        raise FreezeError("To plan a LoRA run, give --lora_rank.")
    if targets == ("all",) or given.is_on("lora_target_linear"):
        targets = ("all-linear",)
    if not uses_lora:
        return None, ()
    return rank or 1, targets


def _quantization_bits(given: _FlagReader, method: str | None) -> int | None:
    """Return the bits that the weights are quantized to, or None. A later flag overrides an earlier one."""
    bits = 4 if method == "qlora" else None
    bits_by_switch = {"load_in_4bit": 4, "load_in_8bit": 8}
    for name in given.spelling:
        if name == "bits":
            is_unquantized = str(given.text(name)).lower() in (*_OFF_WORDS, "16", "32")
            bits = None if is_unquantized else given.count(name)
        elif name in bits_by_switch:
            if given.is_on(name):
                bits = bits_by_switch[name]
            elif bits == bits_by_switch[name]:
                bits = None
    return bits


def _attention(given: _FlagReader) -> str | None:
    """Return transformers' name for the attention that is asked for, or None for its default."""
    if given.is_on("flash_attention"):
        return "flash_attention_2"
    name = given.text("attn_implementation")
    if name is None:
        return None
    return _ATTENTION_ALIASES.get(name, name)


def _read_gpu_counts(given: _FlagReader, command: Command) -> None:
    """Set `command.gpus` and `command.ranks_per_machine`, deriving either from the other and the number of machines."""
    command.ranks_per_machine = given.count("nproc_per_node")
    machines = given.count("nnodes")
    command.gpus = given.count("gpus")
    if command.gpus is None and command.ranks_per_machine:
        command.gpus = command.ranks_per_machine * (machines or 1)
    if command.gpus and machines:
        command.ranks_per_machine = max(1, command.gpus // machines)


def _packs_samples(flags: Flags) -> bool:
    """Whether any of the flags for packing is on. They are separate features, so a later one does not override."""
    return any(_FlagReader({name: values}).is_on("packing") for name, values in flags.items())


def _note_what_is_not_understood(given: _FlagReader, command: Command) -> None:
    """Add to `command` the features that the planner does not model, and the flags that we do not know."""
    if is_trl_command(given.flags) and "beta" in given.flags:
        command.not_modelled.append("preference training's pairs and reference model")
    stage = given.text("stage", default="sft")
    if stage not in ("sft", "pt"):
        command.not_modelled.append(f"--stage {stage}")
    for name, values in given.flags.items():
        if name in NAMES or name in DEFAULTS:
            continue
        if not NOT_MODELLED.search(name):
            command.unread.append(f"--{name}")
        elif not _is_turned_off(name, values):
            command.not_modelled.append(f"--{name}")


def _is_turned_off(name: str, values: list[str]) -> bool:
    """Whether a flag's value leaves its feature off: a word such as "false" or "none", or a parallel size of 1."""
    value = " ".join(values).lower()
    is_group_of_one = name.endswith("_size") and value == "1"  # as in --tp_size 1
    return value in _OFF_WORDS or is_group_of_one
