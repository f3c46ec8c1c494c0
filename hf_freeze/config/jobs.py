"""Reading a job's own YAML or JSON, as TRL, LLaMA-Factory, axolotl and HfArgumentParser take it."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..findings import Finding, FreezeError
from .commands import read_command
from .files import ConfigFile
from .flags import FLAGS, misspelt_flag, options_from, take_flags
from .frameworks import Framework, framework_of
from .trainer_arguments import split_flags
from .words import Flags, as_flags, as_words

SUFFIXES = (".yaml", ".yml", ".json")
# Options that people write without the "freeze_" that their flags have.
UNPREFIXED = ("top_layers", "train_every", "stream_weights", "trainable_dtype", "untie_head", "slim_checkpoints")

_MODEL_NAME_KEYS = {"model_name_or_path", "base_model"}
_TYPICAL_JOB_KEYS = {
    *FLAGS,
    *"""model output_dir dataset_name deepspeed learning_rate num_train_epochs per_device_train_batch_size
    lr_scheduler_type max_steps finetuning_type use_peft""".split(),
}
_OTHER_CONFIG_KEYS = {"zero_optimization", "distributed_type", "model_type"}  # DeepSpeed's, accelerate's, a model's
LAUNCHER_KEYS = ("accelerate_config", "config_file")
_PATH_KEYS = ("deepspeed", "fsdp_config", *LAUNCHER_KEYS)
# A file may have come from anywhere, so only the command line can ask for a model's code to be run.
_IGNORED_KEYS = ("trust_remote_code", "env")


@dataclass(frozen=True)
class Job:
    """A job's file, its keys as flags, the framework that they are for, and the findings from reading it."""

    file: ConfigFile
    flags: Flags
    framework: Framework
    findings: list[Finding]

    @property
    def accelerate_config(self) -> str | None:
        """The path of the accelerate config that the job names, if that file exists."""
        for key in LAUNCHER_KEYS:
            for path in self.flags.get(key, ()):
                if os.path.isfile(path):
                    return path
        return None

    def before(self, typed: Sequence[str]) -> list[str]:
        """Return the job's keys as command-line words, followed by `typed`, the words of the user's own command line.

        A key that `typed` also sets is left out, so the command line wins.
        """
        overridden = {name.removeprefix("no_") for name, _ in split_flags(typed)}
        kept = {name: values for name, values in self.flags.items() if name not in overridden}
        return [*as_words(kept), *typed]


def is_job(file: ConfigFile) -> bool:
    """Whether a file describes a training job, and is not the config of an engine or of a model."""
    return are_keys_of_a_job({str(key).replace("-", "_") for key in file.data})


def are_keys_of_a_job(keys: set[str]) -> bool:
    """Whether a file with these keys describes a training job."""
    if "model_type" in keys and keys & {"architectures", "hidden_size", "transformers_version"}:
        return False  # a model's config
    if keys & _MODEL_NAME_KEYS or keys >= {"model", "dataset"}:
        return True
    return bool(keys & _TYPICAL_JOB_KEYS) and not keys & _OTHER_CONFIG_KEYS


def read_job(file: ConfigFile) -> Job:
    """Convert a job's file to flags, and check every value that we use."""
    flags = as_flags({key: value for key, value in file.data.items() if key not in _IGNORED_KEYS})
    for key in _PATH_KEYS:
        if key in flags:
            flags[key] = [_resolve_path(path, file) for path in flags[key]]

    framework = framework_of(flags)

    # Both are called for their errors, which here can name the file.
    freeze_keys(file)
    with _errors_placed_at(file):
        read_command(flags, needs_rank=False, framework=framework)

    # Syntax is not judged, since we cannot know whose parser will read the file.
    findings = [finding for finding in file.findings if finding.code != "syntax"]
    findings += keys_without_effect(file)
    lora_note = _note_on_inactive_lora(file, flags, framework)
    if lora_note:
        findings.append(lora_note)
    if lora_note and "method" not in framework.defaults:
        flags[str(framework.lora_switch)] = ["false"]  # among typed flags, those keys would imply it
    return Job(file, flags, framework, findings)


def _note_on_inactive_lora(file: ConfigFile, flags: Flags, framework: Framework) -> Finding | None:
    """Return a note if the job has lora_* keys, but not the key with which its framework turns LoRA on."""
    enabling_key = framework.lora_switch
    lora_keys = [key for key in flags if key.startswith("lora_")]
    if enabling_key is None or enabling_key in flags or not lora_keys:
        return None
    message = f"{lora_keys[0]} has no effect without {enabling_key}, so every weight trains."
    return Finding("idle-key", "note", message, f"Set {enabling_key} if you meant LoRA.", *file.place_of(lora_keys[0]))


def keys_without_effect(file: ConfigFile, own_names: Collection[str] = ()) -> list[Finding]:
    """Warn of keys that look meant for us but are not read: those inside a block, or without their "freeze_".

    `own_names` are the names that the user's script defines itself.
    """
    findings = []
    for key, line in file.lines.items():
        block, _, written_name = key.rpartition(".")
        name = written_name.replace("-", "_")
        # A block of defaults that `<<:` brings to the top level is read there.
        is_also_at_top = written_name in file.data
        if block and name in FLAGS and not is_also_at_top:
            fix = "Move it to the top level."
        elif not block and name in UNPREFIXED and name not in own_names:
            fix = f"Write freeze_{name}."
        else:
            continue
        findings.append(Finding("misplaced-key", "warning", f"hf_freeze does not read {key}.", fix, file.name, line))
    return findings


def freeze_keys(file: ConfigFile, own_names: Collection[str] = ()) -> dict[str, list[str]] | None:
    """Check our freeze_* keys in a file, and return them as flags, or None if it has none.

    A framework's own freeze_* keys are left alone, and so are `own_names`, which the user's script defines.
    """
    key_by_name = {str(key).replace("-", "_"): key for key in file.data}
    ours = {}
    for name, key in key_by_name.items():
        if name in FLAGS:
            ours[key] = file.data[key]
        elif name not in own_names and (intended := misspelt_flag(name)):
            raise FreezeError(f"{file.name}:{file.lines.get(key, 1)}: {key} is not a key. Did you mean {intended}?")
    if not ours:
        return None

    # Each key is checked alone, so that an error can name its line.
    for key, value in ours.items():
        with _errors_placed_at(file, key):
            # Without a number of layers, any other flag would be refused as having no effect.
            flags, _ = take_flags([], defaults={"freeze_top_layers": ["0"], **as_flags({key: value})})
            options_from(flags)
    return as_flags(ours)


@contextmanager
def _errors_placed_at(file: ConfigFile, key: str = "") -> Iterator[None]:
    """Start the message of any FreezeError in the block with the file's name and the key's line."""
    try:
        yield
    except FreezeError as error:
        place = ":".join(str(part) for part in file.place_of(key) if part)
        raise FreezeError(f"{place}: {error}") from error


def _resolve_path(path: str, job_file: ConfigFile) -> str:
    """Find a file that a job names. A value that names no file comes back unchanged."""
    # A framework looks from the working directory; people also keep the two files side by side.
    for candidate in (os.path.expanduser(path), str(Path(job_file.name).parent / path)):
        if os.path.isfile(candidate):
            return candidate
    return path
