"""`hf-freeze plan --write`: a recipe as a complete job, and the command that starts it."""

import json
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..config.files import read_text
from ..config.flag_names import LENGTHS, our_name
from ..config.frameworks import SWIFT, TRAINER, Framework, Keys
from ..config.job_editing import MARK, as_yaml, edited_json, edited_yaml
from ..config.job_keys import in_users_spelling, needed_keys
from ..config.jobs import Job
from ..config.model_loading import is_pattern
from ..config.parsing import split_names
from ..config.words import Flags, as_flags
from ..findings import Finding, FreezeError
from ..text import cause, printable, some

if TYPE_CHECKING:
    from ..planning.plan import Plan
    from ..planning.recipes.recipe import Recipe

# Flags that describe the machine or the plan, and are no keys of a job.
_ONLY_FOR_THE_PLAN = {*LENGTHS, "model", "gpus", "nproc_per_node", "nnodes", "padded", "chunked_loss", "local_rank"}
# A recipe says these anew, perhaps with other keys than the user typed.
_SAID_BY_METHOD = {"method", "use_peft", "bits", "load_in_4bit", "load_in_8bit"}
_DATA_KEYS = {"dataset_name", "dataset", "datasets", "train_file", "pretraining_dataset", "cached_dataset"}


class Source(NamedTuple):
    """What the user gave `hf-freeze plan`."""

    job: Job | None
    typed: Flags  # after the model or the job
    model: str
    seq_len: int
    framework: Framework


def check_target(path: Path, framework: Framework, overwrite: bool) -> None:
    """Raise if a job cannot or may not be written to this path."""
    suffixes = (".yaml", ".yml", ".json") if framework.takes_json else (".yaml", ".yml")
    if path.suffix not in suffixes:
        raise FreezeError(f"{path} must end in {' or '.join(suffixes)} for {framework.name} to read it.")
    if os.path.lexists(path) and not overwrite:
        raise FreezeError(f"{path} exists. Give another name, or --overwrite.")


def write_job(path: Path, source: Source, plan: "Plan", recipe: "Recipe", overwrite: bool) -> list[str]:
    """Write a recipe as a job. Return the lines that say what was written; the last is the command that starts it."""
    job, framework = source.job, source.framework
    own = dict(job.file.data) if job else {}
    changes = _changes(source, recipe, as_flags(own))
    has_sample_data = job is None and not _DATA_KEYS & changes.keys()
    if has_sample_data:
        changes |= framework.sample_data
    remarks = {"learning_rate": recipe.learning_rate_source}
    if has_sample_data:
        remarks |= dict.fromkeys(list(framework.sample_data)[:1], "a sample; put your own data here")

    command = _command(path, framework, plan)
    if path.suffix == ".json":
        text = edited_json(own, changes)
    else:
        heading = printable(f"# {MARK}: {recipe.name}. Start it with: {command}")
        text = f"{heading}\n{edited_yaml(_yaml_text(job), changes, remarks)}"
    _write(path, text, overwrite)

    lines = [f"Wrote {path} ({recipe.name})" + (f", with changes to {some(changes, 30)}." if job and changes else ".")]
    if has_sample_data:
        lines.append(f"It names sample data: set {next(iter(framework.sample_data))} to your own.")
    if framework is TRAINER:
        lines.append("train.py stands for your script, which has to read these keys, as examples/from_job.py does.")
    if own.get("resume_from_checkpoint") and changes:
        lines.append("It still has resume_from_checkpoint. Take that out if the recipe trains other weights.")
    if plan._all_gpus > 1:
        lines.append(
            f"It is planned for {plan._all_gpus} GPUs. See that the command finds just those; on several machines, "
            "add your launcher's settings for them."
        )
    return [*lines, "Start it with:", command]


def errors_in_job(path: Path, plan: "Plan") -> list[Finding]:
    """Lint a written job, which may conflict with a config of the user's that it still names."""
    from ..lint.check import lint_config

    return [finding for finding in lint_config(path, world_size=plan._all_gpus) if finding.severity == "error"]


def _changes(source: Source, recipe: "Recipe", in_job: Flags) -> dict[str, Any]:
    """Return the keys to set in a job that has these: the model, the length, typed flags and the recipe."""
    framework = source.framework
    wanted = framework.spell({"model": source.model, "seq_len": source.seq_len})
    if source.job is None:
        wanted |= framework.new_job
    wanted |= _typed_keys(source.typed, framework)
    wanted = in_users_spelling(wanted, in_job)
    # The recipe comes last, so it overrules the rest, under whichever name that has a setting.
    wanted |= in_users_spelling(recipe._keys, {**in_job, **as_flags(wanted)})
    wanted_flags = as_flags(wanted)
    changed = {key: value for key, value in wanted.items() if value is None or wanted_flags[key] != in_job.get(key)}
    return needed_keys(changed, in_job, framework)


def _typed_keys(typed: Flags, framework: Framework) -> Keys:
    """Return the flags that were typed after the model or the job, as this framework's keys."""
    settings: dict[str, Any] = {}
    for flag, words in typed.items():
        name = our_name(flag)
        if name in _ONLY_FOR_THE_PLAN | _SAID_BY_METHOD:
            continue
        if name == "dataset_name" and name not in framework.sample_data:
            raise FreezeError(f"{framework.name} has no {name}. Its key is {next(iter(framework.sample_data))}.")
        if name == "lora_targets" and words == ["all"]:
            words = ["all-linear"]
        if name == "lora_targets" and not is_pattern(words):
            settings[name] = split_names(words, f"--{flag}")
        elif flag.startswith("no_") and not words:
            settings[flag.removeprefix("no_")] = False
        else:
            values = [_as_value(word) for word in words] or [True]
            key = flag if name == "packing" else name  # whose other names are features of their own
            settings[key] = values if len(values) > 1 else values[0]
    return framework.spell(settings)


def _as_value(word: str) -> Any:
    """Read a flag's word as a number, a truth value or a JSON object, if it is one."""
    with suppress(ValueError, RecursionError):
        value = json.loads(word.lower() if word in ("True", "False") else word)
        return word if value is None else value
    return word


def _yaml_text(job: Job | None) -> str:
    """Return the user's job as YAML, without the heading that an earlier --write gave it."""
    if job is None:
        return ""
    path = Path(job.file.name)
    if path.suffix.lower() == ".json":
        return as_yaml(job.file.data)
    text = read_text(path)
    first_line, _, rest = text.partition("\n")
    return rest if first_line.startswith(f"# {MARK}: ") and "Start it with:" in first_line else text


def _command(path: Path, framework: Framework, plan: "Plan") -> str:
    task = plan.task
    if framework is SWIFT and task != "sft":
        task = "rlhf"
    start = framework.start
    if plan._gpus == 1 and framework.start_alone:
        start = framework.start_alone
    return "hf-freeze run " + start.format(job=shlex.quote(str(path)), task=task, gpus=plan._gpus)


def _write(path: Path, text: str, overwrite: bool) -> None:
    """Create the file. One that is overwritten, perhaps the user's own job, is whole at every moment."""
    staged = path.with_name(f".{path.name}.{os.getpid()}") if overwrite else path
    try:
        with staged.open("x", encoding="utf-8", errors="surrogateescape") as file:
            file.write(text)
        staged.replace(path)
    except OSError as error:
        raise FreezeError(f"Cannot write {path} ({cause(error)}).") from error
