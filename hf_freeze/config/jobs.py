"""A job's own YAML or JSON, as TRL, LLaMA-Factory, axolotl and HfArgumentParser take it."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ..findings import Finding, FreezeError
from .commands import Flags, as_flags, as_words, is_trls, read_command
from .files import ConfigFile
from .flags import FLAGS, misspelt_flag, options_from, take_flags
from .settings import split_flags

SUFFIXES = (".yaml", ".yml", ".json")
_NAMES_ITS_MODEL = {"model_name_or_path", "base_model"}
_ONLY_IN_JOBS = {*FLAGS, "model", "output_dir", "dataset_name", "deepspeed", "learning_rate", "num_train_epochs"}
_ONLY_IN_JOBS |= {"per_device_train_batch_size", "lr_scheduler_type", "max_steps", "finetuning_type", "use_peft"}
_ONLY_IN_OTHERS = {"zero_optimization", "distributed_type", "model_type"}
UNPREFIXED = ("top_layers", "train_every", "stream_weights", "trainable_dtype", "untie_head", "slim_checkpoints")
_NAME_FILES = ("deepspeed", "fsdp_config", "accelerate_config", "config_file")


@dataclass(frozen=True)
class Job:
    file: ConfigFile
    flags: Flags
    findings: list[Finding]

    @property
    def accelerate_config(self) -> str | None:
        named = (path for key in ("accelerate_config", "config_file") for path in self.flags.get(key, ()))
        return next(filter(os.path.isfile, named), None)

    def before(self, typed: Sequence[str]) -> list[str]:
        """Its keys as a command line that ends with what was typed, which wins."""
        overridden = {name.removeprefix("no_") for name, _ in split_flags(typed)}
        return [*as_words({name: values for name, values in self.flags.items() if name not in overridden}), *typed]


def is_job(file: ConfigFile) -> bool:
    keys = {str(key).replace("-", "_") for key in file.data}
    if "model_type" in keys and keys & {"architectures", "hidden_size", "transformers_version"}:
        return False  # a model's config
    return bool(keys & _NAMES_ITS_MODEL or (keys & _ONLY_IN_JOBS and not keys & _ONLY_IN_OTHERS))


def read_job(file: ConfigFile) -> Job:
    """Every value that we use is checked here, where an error can name the file."""
    # A file may have come from anywhere, so only the command line can ask for a model's code to be run.
    flags = as_flags({key: value for key, value in file.data.items() if key not in ("trust_remote_code", "env")})
    for key in (key for key in _NAME_FILES if key in flags):
        flags[key] = [_found_from(file, name) for name in flags[key]]
    freeze_keys(file)
    with _naming(file):
        read_command(flags, needs_rank=False)
    # Not of its syntax, since we cannot know whose parser will read it.
    findings = [finding for finding in file.findings if finding.code != "syntax"] + keys_without_effect(file)
    switch = "use_peft" if is_trls(flags) else "adapter" if "base_model" in flags else None
    if switch and switch not in flags and (idle := next((key for key in flags if key.startswith("lora_")), None)):
        flags["use_peft"] = ["false"]
        message = f"{idle} has no effect without {switch}, so every weight trains."
        findings.append(Finding("idle-key", "note", message, f"Set {switch} if you meant LoRA.", *file.place_of(idle)))
    return Job(file, flags, findings)


def keys_without_effect(file: ConfigFile, own_names: Collection[str] = ()) -> list[Finding]:
    """Those that look meant for us: inside a block, or under the callback's name for them."""
    findings = []
    for key, line in file.lines.items():
        block, _, name = key.replace("-", "_").rpartition(".")
        # A block of defaults that `<<:` brings to the top level is read there.
        is_also_at_top = key.rpartition(".")[2] in file.data
        if (name in FLAGS and block and not is_also_at_top) or (
            name in UNPREFIXED and not block and name not in own_names
        ):
            fix = "Move it to the top level." if block else f"Write freeze_{name}."
            findings.append(
                Finding("misplaced-key", "warning", f"hf_freeze does not read {key}.", fix, file.name, line)
            )
    return findings


def freeze_keys(file: ConfigFile, own_names: Collection[str] = ()) -> dict[str, list[str]] | None:
    """Ours, as flags, or None if it has none. A framework's own freeze_* keys are left alone."""
    keys = {str(key).replace("-", "_"): key for key in file.data}
    for name, key in keys.items():
        if name not in own_names and (near := misspelt_flag(name)):
            raise FreezeError(f"{file.name}:{file.lines.get(key, 1)}: {key} is not a key. Did you mean {near}?")
    ours = {key: file.data[key] for name, key in keys.items() if name in FLAGS}
    for key, value in ours.items():
        with _naming(file, key):
            options_from(take_flags([], {"freeze_top_layers": ["0"], **as_flags({key: value})})[0])
    return as_flags(ours) if ours else None


@contextmanager
def _naming(file: ConfigFile, key: str = "") -> Iterator[None]:
    try:
        yield
    except FreezeError as error:
        raise FreezeError(f"{':'.join(map(str, filter(None, file.place_of(key))))}: {error}") from error


def _found_from(file: ConfigFile, name: str) -> str:
    """A framework looks from the working directory; people also keep the two files side by side."""
    places = (os.path.expanduser(name), str(Path(file.name).parent / name))
    return next(filter(os.path.isfile, places), name)
