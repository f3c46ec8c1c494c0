"""What there is to know of a framework. The values and methods here are those of one that does nothing of its own."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ..job_data import ChatFormat, DataPlace, Example, JobData, Kind, Row

if TYPE_CHECKING:
    from ..words import FlagReader, Flags

Keys = Mapping[str, Any]  # entries of a job's file; None says that a key has to go
ALL_LINEAR = ("all-linear",)
# What a framework casts to fp32 after loading. For "everything", the dtype is float32 too.
Upcasts = Literal["nothing", "everything", "what trains", "embeddings", "embeddings for a moment"]
TEMPLATE_FILE = "chat_template.jinja"


class FreezeMode(NamedTuple):
    """A framework's own way of freezing."""

    layers: int  # the last that train, or if it is negative the first
    modules: tuple[str, ...]  # that train in those; all of them if there is none
    extra_modules: tuple[str, ...]  # that train outside the layers
    has_masters: bool


class RecipeFacts(NamedTuple):
    """What a framework may want to know of a recipe, beside its settings."""

    flags: "Flags"  # the user's
    has_adapter: bool
    zero_stage: int


class JobPart(NamedTuple):
    """Some keys of a job, and the files that they name: the text of each, by its name in the job's own folder."""

    keys: Keys
    files: Mapping[str, str] = {}


class Framework:
    """How one framework names, reads and starts a job. Settings that are not `Keys` go by our names."""

    key: str  # as --for takes it
    name: str
    program: str | None = None  # the start of its command's name, or of its package's

    # Its words

    spellings: Mapping[str, str | None]  # where its name for a setting is not ours; None if it has no such setting
    methods: Mapping[str, Keys]  # what asks for "full", "lora" and "qlora"
    all_linear: Keys | None = None  # LoRA on every linear layer, if that is not a list with peft's word for it
    joins_lists = False  # it takes names as one text, with commas
    switches: Mapping[tuple[str, bool], Keys] = {}  # those that it says in another way
    words: Mapping[tuple[str, str], str] = {}  # its own for a setting's value
    takes_json = True
    takes_fsdp_flag = False  # Trainer's own "full_shard auto_wrap"
    lora_switch: str | None = None  # the key without which its lora_* keys do nothing

    # Its keys that the planner does not read. Any that is in neither list leaves a plan without a verdict.

    harmless: str = ""  # they do not change a step's memory
    harmless_when_off: str = ""  # they do, in ways that are not modelled

    def spelling(self, name: str) -> str | None:
        """Return its name for a setting of ours, or None if it has no such setting."""
        return self.spellings.get(name, name)

    def spell(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the keys of a job that say these settings."""
        keys: dict[str, Any] = {}
        for name, value in settings.items():
            spelling = self.spelling(name)
            if name == "method":
                keys |= self.methods[value]
            elif isinstance(value, bool) and (name, value) in self.switches:
                keys |= self.switches[name, value]
            elif name == "lora_targets" and value == ALL_LINEAR and self.all_linear:
                keys |= self.all_linear
            elif spelling and isinstance(value, tuple):
                keys[spelling] = ",".join(value) if self.joins_lists else list(value)
            elif spelling and isinstance(value, str):
                keys[spelling] = self.words.get((name, value), value)
            elif spelling:
                keys[spelling] = value
        return keys

    # Reading a job

    defaults: Mapping[str, str] = {}  # where they are not Trainer's
    method_defaults: Mapping[str, Mapping[str, str]] = {}
    task_keys: tuple[str, ...] = ()  # any of which shows what is trained
    data_keys: tuple[str, ...]  # any of which names the data
    held_out_keys: tuple[str, ...]  # any of which says what is held out, and can stay beside other data
    template_keys: tuple[str, ...]  # any of which chooses a chat template
    # When it loads the model straight onto the GPU, which no framework does under ZeRO-3 or FSDP unless it quantizes.
    loads_onto_gpu: Literal["never", "in one process", "always"] = "always"
    cuts_nothing_at_null = False  # a length of null turns its default off
    epochs = 3  # by default
    evaluates_what_is_held_out = False  # with no `eval_strategy`

    def recognises(self, flags: "Flags") -> bool:
        """Whether a job's keys, or a command's flags, look written for it."""
        raise NotImplementedError

    def implied(self, given: "FlagReader", method: str) -> dict[str, str]:
        """Return its defaults for a run with these flags."""
        return {**self.defaults, **self.method_defaults.get(method, {})}

    def reads(self, name: str, values: list[str]) -> bool:
        """Whether one of the methods here reads this flag, which other frameworks do not have."""
        return False

    def trainer_arguments(self, given: "FlagReader") -> dict[str, Any]:
        """Return the arguments of Trainer's that it sets from keys of its own."""
        return {}

    def samples_per_step(self, given: "FlagReader", gpus: int) -> int | None:
        """Return the samples in one rank's step, if it takes the accumulation from that."""
        return None

    def dtypes(self, given: "FlagReader", method: str, attention: str | None) -> tuple[str | None, Upcasts]:
        """Return the dtype that it loads the model in, and what it then casts to fp32."""
        return given.text("dtype"), "nothing"

    def task(self, given: "FlagReader") -> str:
        """Return the name of what is trained, which is not in TASKS if the planner does not know it."""
        name = "sft"
        for key in self.task_keys:
            name = str(given.text(key, default=name)).lower()
        return name

    def eval_batch_size(self, given: "FlagReader") -> int:
        """Return the size of an evaluation's batches, if the flags leave that open."""
        return 8

    def splits_long_texts(self, given: "FlagReader", is_data_new: bool) -> bool:
        """Whether it trains on all of a text that is too long: by itself, by the flags, or by the keys that we add."""
        return True

    def shares_with_reference(self, given: "FlagReader") -> bool:
        """Whether its reference model gets the policy's frozen weights."""
        return False

    def freeze_mode(self, given: "FlagReader", method: str) -> FreezeMode | None:
        """Return what it freezes by itself, if anything."""
        return None

    def named_data(self, given: "FlagReader") -> DataPlace | None:
        """Return the data that the flags name, if that is one data set."""
        raise NotImplementedError

    # Writing a job

    new_job: Keys = {}  # what it needs beside the model, the data and the recipe
    keys_by_kind: Mapping[Kind, Keys] = {}  # what has it train for data of a kind, where that is not its default
    kind_for_sft = Kind.CHATS  # of the sample data
    needs_own_script = False

    def command(self, job: str, task: str, gpus: int) -> str:
        """Return the command that starts a job, on a machine with so many GPUs."""
        raise NotImplementedError

    def for_recipe(self, settings: dict[str, Any], recipe: RecipeFacts) -> dict[str, Any]:
        """Return a recipe's settings with what it demands beside them."""
        return settings

    def unpacking_keys(self, config_class: str) -> Keys:
        """Return what has it unpack an FP8 or MXFP4 checkpoint, given the name of that quantizer's config."""
        return {}

    def warm_up(self, share: float) -> Keys:
        """Return the keys for a warm-up over this share of the steps."""
        return {"warmup_ratio": share}

    def uses_template(self, kind: Kind, is_chat: bool) -> bool:
        """Whether it writes such data out with a chat template."""
        return is_chat

    def can_set_template(self, kind: Kind) -> bool:
        """Whether a job for such data can give a model a template."""
        return True

    def row_of(self, example: Example) -> Row:
        """Return an example as it has to be in a file. Raise FreezeError if it cannot train on such a one."""
        if example.is_chat and example.kind is Kind.COMPLETIONS:
            return Example(Kind.CHATS, [], example.messages, tools=example.tools).as_row()
        return example.as_row()

    def can_read(self, split: str | None) -> bool:
        """Whether a job can name this split of a data set."""
        return True

    def keys_for_other_data(self, own: "Flags", kind: Kind) -> list[str]:
        """Return the keys that have to go when a job gets new data of this kind."""
        return list(self.data_keys)

    def for_data(self, data: JobData, folder: str) -> JobPart:
        """Return what names the data and holds some of it out. Files will be put in `folder`."""
        raise NotImplementedError

    def for_chats(self, chat: ChatFormat, model: str, folder: str) -> JobPart:
        """Return what has it write chats out in this format, for the model of this name."""
        raise NotImplementedError

    def for_answers_only(self, data: JobData, chat: ChatFormat) -> Keys | None:
        """Return what leaves the prompts out of the loss, or None if that cannot be had."""
        return {}

    def for_model(self, model: str, model_type: str) -> Keys:
        """Return what it needs to be told of the model with this name and type."""
        return {}


def only_entry(words: list[str]) -> dict[str, Any]:
    """Return the block in a job's list that has just one. For any other value, return an empty one."""
    with suppress(ValueError, TypeError, RecursionError):
        (word,) = words
        return dict(json.loads(word))
    return {}


def place_in(entry: Mapping[str, Any]) -> DataPlace | None:
    """Return the data that a block with load_dataset's arguments names, unless that is several files."""
    path = entry.get("data_files") or entry.get("path")
    if isinstance(path, list) and len(path) == 1:
        path = path[0]
    return DataPlace(path, entry.get("name"), entry.get("split")) if isinstance(path, str) else None


def without_none(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return a block without the keys that have no value."""
    return {key: value for key, value in entry.items() if value is not None}
