"""Finding the files that DeepSpeed and torch.distributed.checkpoint (FSDP) put in a checkpoint.

`ranks` are the ranks that left files in the folder. Without a shared disk, they are only one node's.
"""

import os
import re
import shlex
from functools import partial
from pathlib import Path

from .folder_layout import Layout
from .torch_file import distributed_items, read_distributed_file, read_state_file

# The folder of one DeepSpeed save, which it calls a tag: global_step500.
_DEEPSPEED_TAG = re.compile(r"global_step[0-9]+")
# The 3 in Trainer's rng_state_3.pth, DeepSpeed's zero_pp_rank_3_..., and FSDP's __3_0.distcp.
_RANK = re.compile(r"(?:rng_state_|zero_pp_rank_|^__)([0-9]{1,6})")


def ranks_with_files(layout: Layout) -> set[int]:
    """Return the ranks that left files in the folder, as their names tell."""
    ranks = set()
    for pattern in ("rng_state_*", "global_step*/*", "*/*.distcp"):
        for path in layout.own(pattern):
            match = _RANK.search(path.name)
            if match:
                ranks.add(int(match[1]))
    return ranks


def lacks_first_rank(ranks: set[int]) -> bool:
    """Return whether other ranks left files and rank 0 did not, as on a later node's own disk."""
    return bool(ranks) and 0 not in ranks


def find_deepspeed_state(layout: Layout, ranks: set[int]) -> None:
    """Add DeepSpeed's files to the layout's state, and report those that are missing."""
    for tag in sorted(layout.folder.glob("global_step*")):
        if not tag.is_dir():
            continue
        if _DEEPSPEED_TAG.fullmatch(tag.name):
            _add_deepspeed_tag(layout, tag, ranks)
        else:  # such as what ds_to_universal adds
            layout.unchecked.append(f"{tag.name}: it is not as DeepSpeed saves it in a run")


def _add_deepspeed_tag(layout: Layout, tag: Path, ranks: set[int]) -> None:
    """Add the files of one global_stepN folder to the layout's state, and report those that it lacks.

    If the checkpoint has no other weights, also set the command that consolidates these files into weights.
    """
    names = layout.attempt(tag, partial(os.listdir, tag))
    if names is None:
        return
    files = layout.own(f"{tag.name}/*.pt")
    if not files and any(layout.is_foreign(tag / name) for name in names):
        return  # another run left it
    for path in files:
        layout.state[path] = partial(read_state_file, path)
    required = [tag / name for name in sorted(_required_deepspeed_names(files, ranks))]
    layout.require(required, "DeepSpeed can neither resume nor consolidate.")
    if not layout.weights:
        quoted = shlex.quote(str(layout.folder))
        layout.consolidation = f"python {quoted}/zero_to_fp32.py {quoted} {quoted} --safe_serialization"


def _required_deepspeed_names(files: list[Path], ranks: set[int]) -> set[str]:
    """Infer the names of all the files that a tag must hold from the files that it does hold."""
    templates = {_RANK.sub("zero_pp_rank_#", path.name) for path in files if "mp_rank_00" in path.name}
    # A rank that left any file here must have left them all; one that left none saved to another node's disk.
    required = set()
    for template in templates:
        for rank in ranks:
            required.add(template.replace("#", str(rank)))
    is_zero3 = "zero_pp_rank_#_mp_rank_00_model_states.pt" in templates
    has_optimizer_states = any("optim_states" in template for template in templates)
    if is_zero3 and not has_optimizer_states:
        required.add("zero_pp_rank_0_mp_rank_00_optim_states.pt")
    has_model_states = any("model_states" in path.name for path in files)
    if not has_model_states and not lacks_first_rank(ranks):
        required.add("mp_rank_00_model_states.pt")
    return required


def find_distributed_state(layout: Layout, ranks: set[int]) -> None:
    """Add to the layout's state the files that the index of each distributed checkpoint lists."""
    subfolders = {path.parent for path in layout.own("*/*.distcp") + layout.own("*/.metadata")}
    for subfolder in sorted(subfolders):
        index = subfolder / ".metadata"
        if lacks_first_rank(ranks) and not index.exists():
            layout.unchecked.append(f"{subfolder.name}: its index is on the first node")
            continue
        items_by_file = layout.attempt(index, partial(distributed_items, index)) or {}
        for name, items in items_by_file.items():
            match = _RANK.search(name)
            if match and ranks and int(match[1]) not in ranks:
                layout.unchecked.append(f"{subfolder.name}/{name}: that rank saved to another node's disk")
            else:
                layout.state[subfolder / name] = partial(read_distributed_file, subfolder / name, items)
        if not layout.weights and "model" in subfolder.name:
            layout.consolidation = shlex.join(["accelerate", "merge-weights", str(subfolder), str(layout.folder)])
