"""Ways to spoil what was saved."""

import json
import os
from pathlib import Path

from safetensors.torch import load_file, save_file
from transformers import Trainer

from hf_freeze.checkpoints.safetensors_file import read_safetensors


def rewrite(change, path="m/model.safetensors"):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(change(tensors) or tensors, path, metadata={"format": "pt"})


def edit_json(path, **changes):
    Path(path).write_text(json.dumps({**json.loads(Path(path).read_text()), **changes}))


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def flip_a_bit(path, key):
    offset = next(tensor.offset for tensor in read_safetensors(Path(path)).tensors if tensor.name == key)
    overwrite(path, offset, bytes([Path(path).read_bytes()[offset] ^ 1]))


def spoiling(step, damage=lambda folder: os.truncate(folder / "model.safetensors", 9000)):
    class Spoiling(Trainer):
        def _save_rng_state(self, output_dir):
            super()._save_rng_state(output_dir)
            if self.state.global_step == step and self.args.should_save:
                damage(Path(output_dir))

        def _push_from_checkpoint(self, folder):
            self.pushed.append(Path(folder).name)

        def _finish_current_push(self):
            pass

        pushed = []

    return Spoiling
