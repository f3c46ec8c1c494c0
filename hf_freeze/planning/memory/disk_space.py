"""A warning at the start when the disk cannot hold the checkpoints to come."""

import math
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from ...checkpoints.files.folder_survey import checkpoints_in
from ...config.dialect import python_or_setting
from ...config.settings import RunSettings
from ...engines.tensors import full_shape
from ...findings import Finding
from ...models.adapters import has_adapters
from ...text import size
from .model_states import checkpoint_bytes
from .optimizer_bytes import optimizer_family
from .state_bytes import Weight, total_bytes, trainable_among

if TYPE_CHECKING:
    from transformers import TrainerState, TrainingArguments


class DiskSpace:
    """The size of a run's checkpoints. Create it before the engine is built, while the shapes are there to read."""

    def __init__(self, model: nn.Module, settings: RunSettings, slim: bool) -> None:
        saved_in_16_bits = settings.deepspeed is not None and settings.precision
        weights = []
        for weight in model.parameters():
            item_size = 2 if saved_in_16_bits else weight.element_size()
            weights.append(Weight(full_shape(weight), item_size, weight.requires_grad, layer=None))
        trainable_bytes = total_bytes(trainable_among(weights))

        # Slim checkpoints share one copy of the frozen weights.
        self.shared_bytes = total_bytes(weights) - trainable_bytes if slim else 0
        if optimizer_family(settings.argument("optim")) or settings.argument("save_only_model"):
            self.bytes_each = checkpoint_bytes(weights, settings, trainable_only=slim or has_adapters(model))
        else:
            # The planner's upper bound for an unknown optimizer's state would be a false alarm here.
            self.bytes_each = trainable_bytes

    def check(self, args: "TrainingArguments", state: "TrainerState") -> list[Finding]:
        """Return a warning if the output folder has too little free space for the rest of the run."""
        folder = Path(args.output_dir)
        if args.save_strategy == "no" or not folder.is_dir():
            return []
        kept = _saves_to_come(args, state)
        if args.save_total_limit and args.save_total_limit > 0:
            # The new one is written before an old one goes, and those that are there now make room in their turn.
            most_new_at_once = max(1, args.save_total_limit + 1 - len(checkpoints_in(folder)))
            kept = min(kept, most_new_at_once)
        needed = self.shared_bytes + kept * self.bytes_each
        free = shutil.disk_usage(folder).free
        if needed <= free:
            return []
        message = f"{kept} checkpoint(s) at a time will take about {size(needed)}, and {folder} has {size(free)} free."
        slim = python_or_setting("slim_checkpoints=True", freeze_slim_checkpoints=True)
        fix = f"Free some space, or set save_total_limit, {slim} or save_only_model."
        return [Finding("disk-space", "warning", message, fix)]


def _saves_to_come(args: "TrainingArguments", state: "TrainerState") -> int:
    """Return how many more checkpoints the run will save: by save_steps, or else one for each epoch left."""
    steps_left = state.max_steps - state.global_step
    if args.save_strategy == "steps" and state.save_steps:
        return math.ceil(steps_left / state.save_steps)
    epochs = state.num_train_epochs
    if epochs > state.max_steps:
        epochs = 1  # for a stream, Trainer puts a huge number in place of the epochs that it cannot count
    return math.ceil(steps_left / state.max_steps * epochs)
