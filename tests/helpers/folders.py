"""Settings that save checkpoints, and what they leave on disk."""

from pathlib import Path

SAVING = dict(max_steps=6, save_strategy="steps", save_steps=2)


def new_bytes(folder, earlier, pattern="*.safetensors"):
    old = {path.stat().st_ino for path in Path(earlier).rglob("*")}
    return sum(path.stat().st_size for path in Path(folder).rglob(pattern) if path.stat().st_ino not in old)


def trainable_bytes(subject):
    return sum(weight.nbytes for weight in subject.parameters() if weight.requires_grad)


KEEPING_ONE = dict(max_steps=6, save_strategy="steps", save_steps=2, save_total_limit=1)


def folders(root="out"):
    return sorted(path.name for path in Path(root).iterdir() if path.is_dir())
