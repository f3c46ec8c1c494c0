"""Settings that save checkpoints, and what they leave on disk."""

from pathlib import Path

SAVING = dict(max_steps=6, save_strategy="steps", save_steps=2)
KEEPING_ONE = dict(SAVING, save_total_limit=1)


def new_bytes(folder, earlier, pattern="*.safetensors"):
    """The size of the matching files in `folder` that are not hard links to files in `earlier`."""
    old_inodes = {path.stat().st_ino for path in Path(earlier).rglob("*")}
    total = 0
    for path in Path(folder).rglob(pattern):
        status = path.stat()
        if status.st_ino not in old_inodes:
            total += status.st_size
    return total


def trainable_bytes(subject):
    """The size of a model's trainable weights."""
    return sum(weight.nbytes for weight in subject.parameters() if weight.requires_grad)


def folders(root="out"):
    """The sorted names of the folders in `root`."""
    return sorted(path.name for path in Path(root).iterdir() if path.is_dir())
