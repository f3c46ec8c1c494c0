"""Which files a saved folder should hold, and what each is for."""

import errno
import itertools
import os
import re
import shlex
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path, PurePosixPath
from typing import TypeVar

from ..findings import Finding
from ..models.adapters import ADAPTER_CONFIG, ADAPTER_FILES
from ..text import cause, some
from .safetensors_file import read_safetensors
from .stored import Contents, Damaged, NotChecked, StoredTensor, read_json
from .torch_file import distributed_items, read_distributed_file, read_state_file, read_torch_file

T = TypeVar("T")
RECORD_NAME, TRAINER_STATE = "hf_freeze.json", "trainer_state.json"
SAFETENSORS_INDEX = "model.safetensors.index.json"
# In the order in which from_pretrained looks for them.
_MODEL_FILES = ("model.safetensors", SAFETENSORS_INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
_STATE_FILES = ("optimizer.pt", "optimizer.bin", "scheduler.pt", "scaler.pt", "rng_state*.pth", "*model_fsdp*.bin")
_JSON_FILES = (
    *(f"{kind}config.json" for kind in ("", "generation_", "tokenizer_", "preprocessor_")),
    *(ADAPTER_CONFIG, TRAINER_STATE, "tokenizer.json", "special_tokens_map.json", "vocab.json"),
)
_VARIANTS = ("model.*.safetensors", "model.safetensors.index.*.json", "pytorch_model.*.bin", "*.bin.index.*.json")
_SHARD = re.compile(r"-\d{5}-of-\d{5}")
_DEEPSPEED_TAG = re.compile(r"global_step[0-9]+")
_CHECKPOINT = re.compile(r"checkpoint-([0-9]+)")
_RANK = re.compile(r"(?:rng_state_|zero_pp_rank_|^__)([0-9]{1,6})")

GO_BACK = "Go back to an earlier checkpoint, or save again."
_INTERRUPTED = "Likely an interrupted save or copy, or a full disk."


def _never(_path: Path) -> bool:
    return False


@dataclass
class Layout:
    folder: Path
    weights: list[Path] = field(default_factory=list)  # what from_pretrained would load
    state: dict[Path, Callable[[], Contents]] = field(default_factory=dict)  # what only a resume needs
    weight_map: dict[str, str] | None = None
    standard_names: bool = True
    is_later_node: bool = False  # its share of a multi-node save, which has no weights
    consolidation: str | None = None  # the command that turns the engine's shards into weights
    findings: list[Finding] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # of those, the files that we could not read
    unknown_forms: list[Path] = field(default_factory=list)
    is_foreign: Callable[[Path], bool] = _never  # another run left it there

    def own(self, pattern: str) -> list[Path]:
        return sorted(path for path in self.folder.glob(pattern) if not self.is_foreign(path))

    @property
    def is_adapter(self) -> bool:
        return any(path.name in ADAPTER_FILES for path in self.weights)

    def pass_over(self, what: str) -> None:
        self.unchecked.append(what)
        self.unread.append(what)

    def error(self, code: str, path: Path, message: str, fix: str = GO_BACK) -> None:
        self.findings.append(Finding(code, "error", message, fix, str(path)))

    def attempt(self, path: Path, read: Callable[[], T]) -> T | None:
        """Damage to one file becomes a finding, and the others are still checked."""
        try:
            return read()
        except NotChecked as reason:
            self.pass_over(f"{path.name}: it {reason}")
            self.unknown_forms += [path] if reason.code == "unknown-form" else []
        except Damaged as damage:
            self.error(damage.code, path, f"{path.name} {damage}. {_INTERRUPTED}")
        except OSError as error:
            if error.errno == errno.EIO:
                self.error("unreadable", path, f"{path.name} cannot be read ({cause(error)}).", "Check the disk.")
            else:
                self.pass_over(f"{path.name}: it cannot be read ({cause(error)})")
        return None


def read_weight_file(path: Path) -> Contents:
    return read_safetensors(path) if path.suffix == ".safetensors" else read_torch_file(path)


def safetensors_in(folder: Path) -> list[StoredTensor]:
    """Those that from_pretrained would load, and that can be read."""
    layout = survey(folder)
    files = (path for path in layout.weights if path.suffix == ".safetensors")
    contents = (layout.attempt(path, partial(read_safetensors, path)) for path in files)
    return [tensor for part in contents if part for tensor in part.tensors]


def checkpoints_in(folder: Path) -> list[Path]:
    """Oldest first."""
    numbered = ((_CHECKPOINT.fullmatch(path.name), path) for path in folder.glob("checkpoint-*") if path.is_dir())
    return [path for _, path in sorted((int(match[1]), path) for match, path in numbered if match)]


def set_aside(checkpoint: Path, prefix: str = "_corrupt") -> Path | None:
    """Rename it to something that resume, rotation and pushes to the Hub all pass over."""
    names = (f"{prefix}-{checkpoint.name}" + (f".{attempt}" if attempt else "") for attempt in itertools.count())
    try:
        return checkpoint.rename(next(path for path in map(checkpoint.with_name, names) if not path.exists()))
    except OSError:
        return None  # Another machine that shares the disk was first, or the disk has no rename.


def loaded_first(folder: Path, adapter: bool = False) -> Path | None:
    """A folder may hold a model and an adapter. `adapter` says which of them is meant."""
    names = (*ADAPTER_FILES, *_MODEL_FILES) if adapter else (*_MODEL_FILES, *ADAPTER_FILES)
    variants = (path for pattern in _VARIANTS for path in sorted(folder.glob(pattern)) if not _SHARD.search(path.name))
    paths = itertools.chain((folder / name for name in names), variants)
    return next((path for path in paths if path.exists() or path.is_symlink()), None)


def adapter_folders(layout: Layout) -> list[Path]:
    """PEFT saves each adapter but the default one in a folder of its own."""
    return [path.parent for path in layout.own(f"*/{ADAPTER_CONFIG}") if "checkpoint" not in path.parent.name]


def survey(
    folder: Path, adapter: bool = False, is_foreign: Callable[[Path], bool] = _never, has_weights: bool = True
) -> Layout:
    """The weights are those that from_pretrained would load, whoever wrote them. Foreign state is passed over."""
    if folder.is_file():
        return Layout(folder.parent, [folder], standard_names=False)
    os.listdir(folder)  # a glob would take a folder that is closed to us for an empty one
    layout = Layout(folder, is_foreign=is_foreign)
    if has_weights:
        _find_weights(layout, adapter)
    layout.state = {path: partial(read_state_file, path) for pattern in _STATE_FILES for path in layout.own(pattern)}
    rank_files = [*layout.own("rng_state_*"), *layout.own("global_step*/*"), *layout.own("*/*.distcp")]
    ranks = {int(match[1]) for path in rank_files if (match := _RANK.search(path.name))}
    _find_deepspeed(layout, ranks)
    _find_distributed(layout, ranks)
    if ranks and 0 not in ranks and (not layout.weights or _holds_placeholders(layout)):
        layout.consolidation, layout.weights, layout.is_later_node = None, [], True
        layout.unchecked.append("the weights: this is a later node's share of a multi-node save")
        return layout
    _check_resume_state(layout, ranks)
    _check_json_files(layout)
    if not (layout.weights or layout.consolidation or layout.findings or layout.unchecked or adapter_folders(layout)):
        message = "The folder holds no weights. save_model() writes none under FSDP's SHARDED_STATE_DICT."
        fix = "Check that this is the model's folder. Save with FULL_STATE_DICT, or use a checkpoint-N folder."
        layout.error("no-weights", folder, f"{message} Or the save was interrupted.", fix)
    return layout


def _holds_placeholders(layout: Layout) -> bool:
    """transformers 4 has every node write a model under ZeRO-3, and only the first has the weights."""
    contents = Layout(layout.folder).attempt(layout.weights[0], partial(read_weight_file, layout.weights[0]))
    return contents is not None and any(tensor.shape == (0,) for tensor in contents.tensors)


def _find_weights(layout: Layout, adapter: bool) -> None:
    folder = layout.folder
    first = loaded_first(folder, adapter)
    if first is None:
        layout.weights, layout.standard_names = sorted(folder.glob("*.safetensors")), False
        if any(_SHARD.search(path.name) for path in [*layout.weights, *folder.glob("*.bin")]):
            layout.error("missing-file", folder / SAFETENSORS_INDEX, f"There are shards but no index. {_INTERRUPTED}")
    elif first.suffix == ".json":
        layout.weight_map = layout.attempt(first, partial(_weight_map, first))
        layout.weights = [folder / name for name in sorted(set((layout.weight_map or {}).values()))]
    else:
        layout.weights = [first]
        if _has_all_shards(first.with_name(first.name + ".index.json"), first.name):
            message = f"{first.name} lies beside a complete set of shards, and from_pretrained would load it instead."
            fix = f"Move {first.name} away if the shards are the newer save, as after a save over an older model."
            layout.error("stale-file", first, message, fix)


def _weight_map(index: Path) -> dict[str, str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise Damaged("bad-index", "has no weight_map")
    for name in weight_map.values():
        if not isinstance(name, str) or not name or "\0" in name:
            raise Damaged("bad-index", "has an entry that is no file name")
        if PurePosixPath(name).is_absolute() or ".." in re.split(r"[/\\]", name):
            raise Damaged("bad-index", f"points outside the folder, at {name}, which was not opened")
    return weight_map


def _has_all_shards(index: Path, single: str) -> bool:
    # A single file saved over shards deletes them and leaves their index, which does no harm.
    try:
        return all(name != single and (index.parent / name).exists() for name in _weight_map(index).values())
    except (Damaged, OSError):
        return False


def require(layout: Layout, paths: list[Path], consequence: str) -> None:
    missing = [path for path in paths if not path.exists()]
    if missing:
        names = some(path.relative_to(layout.folder) for path in missing)
        layout.error("missing-file", missing[0], f"Missing: {names}. {consequence} {_INTERRUPTED}")


def _find_deepspeed(layout: Layout, ranks: set[int]) -> None:
    for tag in (path for path in sorted(layout.folder.glob("global_step*")) if path.is_dir()):
        if not _DEEPSPEED_TAG.fullmatch(tag.name):  # such as what ds_to_universal adds
            layout.unchecked.append(f"{tag.name}: it is not as DeepSpeed saves it in a run")
            continue
        if (names := layout.attempt(tag, partial(os.listdir, tag))) is None:
            continue
        files = layout.own(f"{tag.name}/*.pt")
        if names and not files and any(layout.is_foreign(tag / name) for name in names):
            continue
        layout.state.update({path: partial(read_state_file, path) for path in files})
        # A rank that left any file here must have left them all; one that left none saved to another node's disk.
        kinds = {_RANK.sub("zero_pp_rank_#", path.name) for path in files if "mp_rank_00" in path.name}
        expected = {tag / kind.replace("#", str(rank)) for kind in kinds for rank in ranks}
        if "zero_pp_rank_#_mp_rank_00_model_states.pt" in kinds and not any("optim_states" in kind for kind in kinds):
            expected.add(tag / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
        if (0 in ranks or not ranks) and not any("model_states" in path.name for path in files):
            expected.add(tag / "mp_rank_00_model_states.pt")
        require(layout, sorted(expected), "DeepSpeed can neither resume nor consolidate.")
        if not layout.weights:
            quoted = shlex.quote(str(layout.folder))
            layout.consolidation = f"python {quoted}/zero_to_fp32.py {quoted} {quoted} --safe_serialization"


def _find_distributed(layout: Layout, ranks: set[int]) -> None:
    homes = {path.parent for pattern in ("*/*.distcp", "*/.metadata") for path in layout.own(pattern)}
    for home in sorted(homes):
        metadata = home / ".metadata"
        if 0 not in ranks and ranks and not metadata.exists():
            layout.unchecked.append(f"{home.name}: its index is on the first node")
            continue
        for name, items in (layout.attempt(metadata, partial(distributed_items, metadata)) or {}).items():
            match = _RANK.search(name)
            if match and ranks and int(match[1]) not in ranks:
                layout.unchecked.append(f"{home.name}/{name}: that rank saved to another node's disk")
            else:
                layout.state[home / name] = partial(read_distributed_file, home / name, items)
        if not layout.weights and "model" in home.name:
            layout.consolidation = shlex.join(["accelerate", "merge-weights", str(home), str(layout.folder)])


def _check_resume_state(layout: Layout, ranks: set[int]) -> None:
    folder, consequence = layout.folder, "Training cannot resume from here."
    # The name alone proves nothing: save_model() may be given any.
    if layout.state and is_checkpoint_name(folder):
        require(layout, [folder / TRAINER_STATE], consequence)
    needed = []
    if layout.own("rng_state_*"):
        needed += [folder / f"rng_state_{rank}.pth" for rank in range(min(ranks, default=0), max(ranks, default=0) + 1)]
    if layout.own("scheduler.pt") and not any(folder.glob("*optimizer*")) and not any(folder.glob("global_*")):
        needed.append(folder / "optimizer.pt")
    require(layout, needed, "Training cannot resume from here as it left off.")


def is_checkpoint_name(folder: Path) -> bool:
    return bool(_CHECKPOINT.fullmatch(folder.resolve().name))


def is_training_state(path: Path) -> bool:
    patterns = (*_STATE_FILES, TRAINER_STATE, "global_step*", "latest*", "zero_to_*.py", "optimizer_*", "*_fsdp_*")
    return any(map(path.match, patterns))


def is_optional_for_resume(path: Path) -> bool:
    """Trainer resumes without these, with a fresh optimizer or other random numbers."""
    return any(path.match(pattern) for pattern in ("optimizer.pt", "scheduler.pt", "scaler.pt", "rng_state*.pth"))


def _check_json_files(layout: Layout) -> None:
    for path in (path for name in _JSON_FILES for path in layout.own(name)):
        content = layout.attempt(path, partial(read_json, path))
        if content is not None and path.name == TRAINER_STATE and "global_step" not in content:
            layout.error("bad-json", path, "trainer_state.json has no global_step, so training cannot resume from it.")
