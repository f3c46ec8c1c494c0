"""`hf-freeze plan --write`: a recipe as a complete job, and the command that starts it."""

import json
import os
import shlex
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..config.files import read_text
from ..config.flag_names import LENGTHS, our_name
from ..config.frameworks import Framework, Keys
from ..config.job_editing import MARK, as_yaml, edited_json, edited_yaml
from ..config.job_keys import in_users_spelling, needed_keys
from ..config.jobs import Job
from ..config.model_loading import is_pattern
from ..config.parsing import split_names
from ..config.words import Flags, as_flags
from ..findings import Finding, FreezeError
from ..text import printable, some
from .plan_source import Source
from .whole_files import write_together

if TYPE_CHECKING:
    from ..planning.jobs.job_contents import JobContents
    from ..planning.plan import Plan
    from ..planning.recipes.recipe import Recipe

# Flags that describe the machine or the plan, and are no keys of a job.
_ONLY_FOR_THE_PLAN = {*LENGTHS, "model", "gpus", "nproc_per_node", "nnodes", "padded", "chunked_loss", "local_rank"}
# A recipe says these anew, perhaps with other keys than the user typed.
_SAID_BY_METHOD = {"method", "use_peft", "bits", "load_in_4bit", "load_in_8bit"}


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
    typed = _typed_keys(source.typed, framework)
    contents = _contents(path, source, as_flags(own) | as_flags(typed), plan.task, recipe.hours)
    changes = _changes(source, typed | contents.keys, recipe, as_flags(own))

    command = "hf-freeze run " + framework.command(shlex.quote(str(path)), plan.task, plan._gpus)
    if path.suffix == ".json":
        text = edited_json(own, changes)
    else:
        heading = printable(f"# {MARK}: {recipe.name}. Start it with: {command}")
        remarks = {"learning_rate": recipe.learning_rate_source, **contents.remarks}
        text = f"{heading}\n{edited_yaml(_yaml_text(job), changes, remarks)}"
    files = {contents.folder / name: pieces for name, pieces in contents.files.items()}
    write_together({**files, path: [text]}, overwrite, folder=contents.folder)

    lines = [f"Wrote {path} ({recipe.name})" + (f", with changes to {some(changes, 30)}." if job and changes else ".")]
    lines += contents.notes
    if framework.needs_own_script:
        lines.append("train.py stands for your script, which has to read these keys, as examples/from_job.py does.")
    if own.get("resume_from_checkpoint") and changes:
        lines.append("It still has resume_from_checkpoint. Take that out if the recipe trains other weights.")
    if plan._all_gpus > 1:
        lines.append(
            f"It is planned for {plan._all_gpus} GPUs. See that the command finds just those; on several machines, "
            "add your launcher's settings for them."
        )
    return [*map(printable, lines), *_commands_afterwards((own | changes).get("output_dir")), "Start it with:", command]


def _contents(path: Path, source: Source, own: Flags, task: str, hours: float | None) -> "JobContents":
    """Return what the job gets beside its recipe. A user's job that keeps its data gets only what that data needs."""
    from ..data.files.text_format import text_format_of
    from ..models.meta import read_config
    from ..planning.jobs.job_contents import JobContents

    framework, data = source.framework, source.data
    contents = JobContents(framework, own, path, source.model, keys=dict(source.task_keys or {}))
    if source.job is None:
        contents.add_missing(framework.for_model(source.model, str(read_config(source.model).get("model_type"))))
    if data and source.is_data_new:
        contents.add_data(data, source.seq_len, hours)
    elif data and source.uses_our_chat_format:
        contents.add_chat_format(data.chat, data.sample.kind)
    elif source.job is None and not own.keys() & framework.data_keys:
        text = None
        with suppress(FreezeError):  # a config alone is enough for a plan
            text = text_format_of(source.model, source.trusts_code)
        contents.add_sample_data(task, text)
    if source.job is None or source.is_data_new:
        contents.add_upkeep(hours, is_folder_typed="output_dir" in source.typed)
    return contents


def _commands_afterwards(output_dir: object) -> list[str]:
    if not isinstance(output_dir, str):
        return []
    out, served = shlex.quote(output_dir), shlex.quote(f"{output_dir.rstrip('/')}-export")
    commands = [f"  hf-freeze verify {out}", f"  hf-freeze export {out} {served}"]
    comparing = f"To see whether it got better, give unseen data to `hf-freeze compare {out} --data FILE`."
    return ["After the run, check its save, and make a model to serve:", *map(printable, [*commands, comparing])]


def errors_in_job(path: Path, plan: "Plan") -> list[Finding]:
    """Lint a written job, which may conflict with a config of the user's that it still names."""
    from ..lint.check import lint_config

    return [finding for finding in lint_config(path, world_size=plan._all_gpus) if finding.severity == "error"]


def _changes(source: Source, chosen: Keys, recipe: "Recipe", in_job: Flags) -> dict[str, Any]:
    """Return the keys to set in a job that has these: the model, the length, the `chosen` ones and the recipe."""
    framework = source.framework
    wanted = framework.spell({"model": source.model, "seq_len": source.seq_len})
    if source.job is None:
        wanted |= framework.new_job
    wanted |= chosen
    wanted = in_users_spelling(wanted, in_job)
    # The recipe comes last, so it overrules the rest, under whichever name that has a setting.
    wanted |= in_users_spelling(recipe._keys, {**in_job, **as_flags(wanted)})
    wanted_flags = as_flags(wanted)
    changed = {key: value for key, value in wanted.items() if value is None or wanted_flags[key] != in_job.get(key)}
    return needed_keys(changed, in_job, framework)


def _typed_keys(typed: Flags, framework: Framework) -> dict[str, Any]:
    """Return the flags that were typed after the model or the job, as this framework's keys."""
    settings: dict[str, Any] = {}
    for flag, words in typed.items():
        name = our_name(flag)
        if name in _ONLY_FOR_THE_PLAN | _SAID_BY_METHOD:
            continue
        if name == "dataset_name" and name not in framework.data_keys:
            raise FreezeError(f"{framework.name} has no {name}. Its key is {framework.data_keys[0]}; or give --data.")
        if name == "lora_targets" and words == ["all"]:
            words = ["all-linear"]
        if name in ("lora_targets", "modules_to_save") and not is_pattern(words):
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
