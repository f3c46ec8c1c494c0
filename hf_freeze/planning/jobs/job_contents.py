"""The keys and files that a written job gets beside its recipe."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...config.frameworks import Framework
from ...config.frameworks.framework import JobPart
from ...config.job_data import SAMPLES, ChatFormat, Kind
from ...config.tasks import TASKS
from ...config.values import number
from ...config.words import Flags
from ...data.files.text_format import TextFormat
from .training_data import TrainingData

COPY = "data.jsonl"
_WARM_UP = 0.05
_FEWEST_SAVES, _MOST_SAVES, _USUAL_SAVES = 4, 100, 10  # between those, one an hour
# Any of these in a job shows that the user has thought about the matter.
_WARM_UP_KEYS = ("warmup_steps", "warmup_ratio")
_SAVE_KEYS = ("save_strategy", "save_steps", "saves_per_epoch")
_EVALUATION_KEYS = ("eval_strategy", "evaluation_strategy", "eval_steps", "evals_per_epoch")


@dataclass
class JobContents:
    """Collects them for the job at `path`. `own` are the keys that the user wrote, which stay unless they name data."""

    framework: Framework
    own: Flags
    path: Path
    model: str
    keys: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Iterable[str]] = field(default_factory=dict)  # the pieces of each, by its name in `folder`
    remarks: dict[str, str] = field(default_factory=dict)  # by key
    notes: list[str] = field(default_factory=list)  # to print

    @property
    def folder(self) -> Path:
        """Where the files go."""
        return self.path.with_name(f"{self.path.stem}-files")

    def _has_any(self, keys: Iterable[str]) -> bool:
        return any(key in self.own for key in keys)

    def add_missing(self, keys: Mapping[str, Any]) -> None:
        """Add those of the keys that the user has not written."""
        self.keys |= {key: value for key, value in keys.items() if key not in self.own}

    def _add_part(self, part: JobPart) -> None:
        self.add_missing(part.keys)
        self.files |= {name: [text] for name, text in part.files.items()}

    def add_data(self, data: TrainingData, seq_len: int, hours: float | None) -> None:
        """Name this data in place of any other, hold some of it out, and score its answers alone."""
        framework, name = self.framework, data.sample.source.place.path
        copy = str(self.folder / COPY) if data.needs_copy else None
        described = data.for_job(seq_len, copy)
        own_held_out = [key for key in framework.held_out_keys if key in self.own]
        if own_held_out:
            described = replace(described, held_out=0)
        part = framework.for_data(described, str(self.folder))
        going = [key for key in framework.keys_for_other_data(self.own, described.kind) if key in self.own]
        self.own = {key: values for key, values in self.own.items() if key not in going}
        self.keys |= dict.fromkeys(going)
        self._add_part(part)
        if copy:
            self.files[COPY] = data.lines_of_the_copy()
            self.remarks[next(iter(part.keys))] = f"a copy of {name}"
            self.notes.append(
                f"{framework.name} cannot read {name} as it is, so the job has a copy, {copy}. If the data changes, "
                "write the job again."
            )
        if data.is_written_out:
            self.notes.append(
                "The model has no chat template, and this job cannot give it one, so the pairs are plain text. For a "
                "chat model, tune it on chats first."
            )
        self.add_chat_format(data.chat, described.kind)
        answers_only = framework.for_answers_only(described, data.chat or ChatFormat())
        self.add_missing(answers_only or {})
        if answers_only is None:
            self.notes.append(f"{framework.name} cannot find the answers in this template, so whole chats are scored.")
        if described.held_out or any(number(self.own[key][0]) != 0 for key in own_held_out):
            self._add_evaluation(hours)
        else:
            self.keys |= {key: None for key in _EVALUATION_KEYS if key in self.own}

    def add_sample_data(self, task: str, text: TextFormat | None) -> None:
        """Name data on the Hub that suits the task and the model. `text` is None if the model has no tokenizer."""
        framework = self.framework
        kind = {"sft": framework.kind_for_sft, "pt": Kind.TEXT}.get(task)
        if task in TASKS and TASKS[task].sequences == 2:
            kind = Kind.PAIRS
        if kind is None:
            self.notes.append(f"It names no data: add yours, as {framework.data_keys[0]}.")
            return
        sample = SAMPLES[kind]
        part = framework.for_data(sample, str(self.folder))
        self._add_part(part)
        self.remarks[next(iter(part.keys))] = "a sample"
        self.notes.append(f"It names sample data, {sample.place.path}. Plan again with --data FILE for your own.")
        if text and framework.uses_template(kind, sample.is_chat):
            # The recipe has left no room for new tokens.
            self.add_chat_format(ChatFormat(text.our_template) if text.chat.has_new_tokens else text.chat, kind)

    def add_chat_format(self, chat: ChatFormat | None, kind: Kind) -> None:
        """Have the chats written out in this format, unless the user has chosen one."""
        if chat is None or self._has_any(self.framework.template_keys):
            return
        if self.framework.can_set_template(kind):
            self._add_part(self.framework.for_chats(chat, self.model, str(self.folder)))
        if chat.new_template:
            self.notes.append("The job gives the model a plain chat template, which needs no new tokens.")
        if chat.has_new_tokens:
            self.notes.append(f"The model has yet to learn {chat.end_token}, so its embedding and its head train too.")

    def _add_evaluation(self, hours: float | None) -> None:
        if not self._has_any(_EVALUATION_KEYS):
            self.add_missing(self.framework.spell({"per_device_eval_batch_size": 1}))
            self.keys |= {"eval_strategy": "steps", "eval_steps": _share_between_saves(hours)}

    def add_upkeep(self, hours: float | None, is_folder_typed: bool) -> None:
        """Add a warm-up, regular saves with a limit, logs, and an output folder that no other run has."""
        if not self._has_any(_WARM_UP_KEYS):
            self.keys |= self.framework.warm_up(_WARM_UP)
        if not self._has_any(_SAVE_KEYS):
            self.keys["save_steps"] = _share_between_saves(hours)
        self.add_missing({"logging_steps": 10})
        is_in_use = any(_holds_something(Path(folder)) for folder in self.own.get("output_dir", ()))
        if "output_dir" not in self.own or (is_in_use and not is_folder_typed):
            self.keys["output_dir"] = str(self._unused_folder())
        if not (is_in_use and is_folder_typed):  # where a limit would delete another run's checkpoints
            self.add_missing({"save_total_limit": 1})

    def _unused_folder(self) -> Path:
        folder, count = self.path.with_name(f"{self.path.stem}-out"), 1
        while folder.exists():
            count += 1
            folder = self.path.with_name(f"{self.path.stem}-out-{count}")
        return folder


def _holds_something(folder: Path) -> bool:
    return any(folder.expanduser().glob("*"))


def _share_between_saves(hours: float | None) -> float:
    saves = _USUAL_SAVES if hours is None else min(max(math.ceil(hours), _FEWEST_SAVES), _MOST_SAVES)
    return round(1 / saves, 3)
