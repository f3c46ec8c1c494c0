"""Reading a training command that is written for Trainer, TRL, LLaMA-Factory, ms-swift or axolotl."""

import json
import math
from dataclasses import dataclass, field
from typing import Any

from ..findings import FreezeError
from .flag_names import HARMLESS, HARMLESS_WHEN_OFF, LENGTHS, NAMES, our_name
from .frameworks import TRAINER, Framework, framework_of
from .frameworks.framework import FreezeMode
from .model_loading import Loading, method_of, read_loading
from .parsing import positive_int
from .tasks import SFT, TASKS, Task
from .trainer_arguments import DEFAULTS, known_arguments
from .values import number
from .words import OFF_WORDS, FlagReader, Flags, as_flags, as_words

_USUAL_PADDING = 128  # tokens; lengths are mostly multiples of it anyway
# axolotl's other words for "true".
_AXOLOTL_ON_WORDS = (["auto"], ["offload"], ["offload_disk"], ["unsloth"])


@dataclass
class Command:
    """What a training command asks for, whichever framework it was written for."""

    framework: Framework = TRAINER
    implied: Flags = field(default_factory=dict)  # the framework's defaults for what the command leaves out
    model: str | None = None
    lengths: dict[str, int] = field(default_factory=dict)  # the longest sequence, by the flag that gave it
    loading: Loading = Loading()
    task: Task = SFT
    arguments: dict[str, Any] = field(default_factory=dict)  # Trainer's, with those that the framework implies
    freeze_mode: FreezeMode | None = None
    gpus: int | None = None
    ranks_per_machine: int | None = None
    eval_batch_size: int = 0  # none if it does not evaluate
    padded: bool = True
    chunked_loss: bool = False
    not_modelled: list[str] = field(default_factory=list)  # what changes memory in ways that the planner does not know
    unknown: list[str] = field(default_factory=list)  # flags that are in no list of ours; they are not modelled either
    harmless: list[str] = field(default_factory=list)  # flags that are known not to change a step's memory


def read_command(flags: Flags, needs_rank: bool = True, framework: Framework | None = None) -> Command:
    """Parse a training command's flags into a Command: its model, adapter, GPUs and Trainer arguments.

    A LoRA run that names no rank raises FreezeError. With `needs_rank=False`, for callers that only ask whether
    there is an adapter, it gets rank 1 instead. Unless `framework` is given, the flags tell it.
    """
    framework = framework or framework_of(flags)
    flags = {**flags, **_model_init_flags(flags)}  # in TRL, model_init_kwargs wins over the flags
    flags = _with_plain_switches(flags)
    implied = _framework_defaults(framework, FlagReader(flags))
    given = FlagReader({**implied, **flags})

    command = Command(framework, implied, model=given.text("model"))
    for name in LENGTHS:
        if name in given.flags:
            command.lengths[name] = positive_int(" ".join(given.flags[name]), f"--{name}")
    _read_gpu_counts(given, command)
    command.arguments = _trainer_arguments(given, command)
    command.loading = read_loading(given, framework, needs_rank)
    _read_task(given, command)
    command.freeze_mode = framework.freeze_mode(given, method_of(given))
    command.padded = given.is_on("padded", default=not _packs_samples(flags))
    command.eval_batch_size = _eval_batch_size(given, framework)
    command.chunked_loss = given.is_on("chunked_loss")
    _note_what_is_not_modelled(given, command)
    return command


def _with_plain_switches(flags: Flags) -> Flags:
    """Return the flags with "true" for axolotl's "bf16: auto" and "gradient_checkpointing: offload"."""
    plain = dict(flags)
    if plain.get("bf16") == ["auto"] and FlagReader(flags).is_on("fp16"):
        plain["bf16"] = ["false"]
    for name in ("bf16", "gradient_checkpointing", "torch_compile"):
        if plain.get(name) in _AXOLOTL_ON_WORDS:
            plain[name] = ["true"]
    return plain


def _framework_defaults(framework: Framework, given: FlagReader) -> Flags:
    """Return, as flags by our names, the framework's defaults for the settings that the command leaves out."""
    method = method_of(given) if "method" in given else framework.defaults.get("method") or method_of(given)
    defaults = framework.implied(given, method)

    already_set = {name.removeprefix("no_") for name in given.spelling}
    if given.is_on("fp16"):
        already_set.add("bf16")
    if "activation_checkpointing" in already_set:
        already_set.add("gradient_checkpointing")
    if any(name in given.flags for name in LENGTHS):
        already_set.add("seq_len")
    return {name: [value] for name, value in defaults.items() if name not in already_set}


def _trainer_arguments(given: FlagReader, command: Command) -> dict[str, Any]:
    """Return the values that the flags give for the arguments in DEFAULTS, under Trainer's names."""
    framework = command.framework
    renamed = {our_name(name): values for name, values in given.flags.items()}
    if "fsdp_version" in given:
        renamed.setdefault("fsdp", ["full_shard"])
    arguments = known_arguments(as_words(renamed)) | framework.trainer_arguments(given)

    samples_per_step = framework.samples_per_step(given, command.gpus or 1)
    if samples_per_step:
        batch_size = given.count("per_device_train_batch_size") or 1
        arguments.setdefault("gradient_accumulation_steps", math.ceil(samples_per_step / batch_size))
    return arguments


def _model_init_flags(flags: Flags) -> Flags:
    """Return the entries of TRL's --model_init_kwargs as flags."""
    text = " ".join(flags.get("model_init_kwargs", ["{}"]))
    try:
        return as_flags(dict(json.loads(text)))
    except (ValueError, TypeError, RecursionError) as error:
        raise FreezeError("--model_init_kwargs takes a JSON object.") from error


def _read_task(given: FlagReader, command: Command) -> None:
    """Set `command.task`, or note that the planner does not know it."""
    name = command.framework.task(given)
    task = TASKS.get(name)
    if task is None:
        command.not_modelled.append(f"{name} training")
        task = Task(name)
    if given.is_on("precompute_ref_log_probs"):
        task = task.with_precomputed_reference()
    if command.framework.shares_with_reference(given):
        task = task.sharing_frozen_weights()
    command.task = task


def _eval_batch_size(given: FlagReader, framework: Framework) -> int:
    """Return the size of an evaluation's batches, or 0 if there is no evaluation."""
    strategy = given.words("eval_strategy") or given.words("evaluation_strategy")
    held_out = [given.words(key) for key in framework.held_out_keys if framework.evaluates_what_is_held_out]
    if not any(values and not _is_turned_off("", values) for values in ([strategy] if strategy else held_out)):
        return 0
    return given.count("per_device_eval_batch_size") or framework.eval_batch_size(given)


def _read_gpu_counts(given: FlagReader, command: Command) -> None:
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
    return any(FlagReader({name: values}).is_on("packing") for name, values in flags.items())


def _note_what_is_not_modelled(given: FlagReader, command: Command) -> None:
    """Add to `command` every feature and flag that is neither modelled nor known to be harmless."""
    method = method_of(given)
    if method not in ("full", "lora") and not command.freeze_mode:
        command.not_modelled.append(f"{given.as_typed('method')} {method}")
    bits, quantizer = command.loading.bits, given.text("quant_method", default="bnb")
    if bits and not (bits in (4, 8) and quantizer in ("bnb", "bitsandbytes")):
        command.not_modelled.append(f"{bits}-bit quantization by {quantizer}")
    if (number(given.text("pad_to_multiple_of")) or 0) > _USUAL_PADDING:
        command.not_modelled.append("--pad_to_multiple_of")
    for name, values in given.flags.items():
        if name in NAMES or name in DEFAULTS or command.framework.reads(name, values):
            continue
        if name.removeprefix("no_") in HARMLESS or (name in HARMLESS_WHEN_OFF and _is_turned_off(name, values)):
            command.harmless.append(f"--{name}")
            continue
        command.not_modelled.append(f"--{name}")
        if name not in HARMLESS_WHEN_OFF:
            command.unknown.append(f"--{name}")


def _is_turned_off(name: str, values: list[str]) -> bool:
    """Whether a flag's value leaves its feature off: a word such as "false" or "none", or a parallel size of 1."""
    value = " ".join(values).lower()
    is_group_of_one = name.endswith(("_size", "_degree")) and value == "1"  # as in --tp_size 1
    return value in (*OFF_WORDS, "0.0") or is_group_of_one
