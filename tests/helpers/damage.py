"""Ways to damage a saved model or checkpoint."""

import json
import os
from pathlib import Path

from safetensors.torch import load_file, save_file
from transformers import Trainer

from hf_freeze.checkpoints.files.safetensors_file import read_safetensors


def rewrite(change, path="m/model.safetensors"):
    """Rewrite a safetensors file. `change` edits its dict of tensors in place, or returns a new one."""
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    changed = change(tensors) or tensors
    save_file(changed, path, metadata={"format": "pt"})


def edit_json(path, **changes):
    """Set top-level keys of a JSON file."""
    data = json.loads(Path(path).read_text())
    Path(path).write_text(json.dumps({**data, **changes}))


def overwrite(path, offset, data):
    """Write bytes into a file at an offset."""
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def flip_a_bit(path, key):
    """Flip one bit in the first byte of the named tensor in a safetensors file."""
    offsets = {tensor.name: tensor.offset for tensor in read_safetensors(Path(path)).tensors}
    offset = offsets[key]
    first_byte = Path(path).read_bytes()[offset]
    overwrite(path, offset, bytes([first_byte ^ 1]))


def _truncate_weights(folder):
    """Cut a checkpoint's weights file short, as an interrupted write would."""
    os.truncate(folder / "model.safetensors", 9000)


def spoiling(step, damage=_truncate_weights):
    """A Trainer class that calls `damage(folder)` on the checkpoint of this step, and only records its pushes."""

    class Spoiling(Trainer):
        pushed = []  # the names of the checkpoints that it would have pushed to the Hub

        # Trainer calls this within a checkpoint's save, after it has written the weights.
        def _save_rng_state(self, output_dir):
            super()._save_rng_state(output_dir)
            if self.state.global_step == step and self.args.should_save:
                damage(Path(output_dir))

        def _push_from_checkpoint(self, folder):
            self.pushed.append(Path(folder).name)

        def _finish_current_push(self):
            pass

    return Spoiling
