"""A warning at the start when the disk cannot hold the checkpoints to come."""

import math
import shutil
from pathlib import Path
from typing import Any

from torch import nn

from ..checkpoints.layout import checkpoints_in
from ..config.settings import RunSettings
from ..engines.tensors import full_shape
from ..findings import Finding
from ..models.adapters import has_adapters
from ..text import size
from .states import Weight, checkpoint_bytes, optimizer_family


class DiskSpace:
    def __init__(self, model: nn.Module, settings: RunSettings, slim: bool) -> None:
        """Before the engine is built, while the shapes are still there to read."""
        narrow = settings.deepspeed is not None and settings.precision
        sizes = ((w, 2 if narrow else w.element_size()) for w in model.parameters())
        weights = [Weight(full_shape(weight), item_size, weight.requires_grad, None) for weight, item_size in sizes]
        self.once = sum(int(w.numel * w.item_size) for w in weights if slim and not w.trainable)
        if optimizer_family(settings.argument("optim")) or settings.argument("save_only_model"):
            self.each = checkpoint_bytes(weights, settings, trainable_only=slim or has_adapters(model))
        else:  # the planner's upper bound for its state would be a false alarm here
            self.each = sum(int(weight.numel * weight.item_size) for weight in weights if weight.trainable)

    def check(self, args: Any, state: Any) -> list[Finding]:
        folder = Path(args.output_dir)
        if args.save_strategy == "no" or not folder.is_dir():
            return []
        steps = state.max_steps - state.global_step
        by_steps = args.save_strategy == "steps" and state.save_steps
        # For a stream, Trainer puts a huge number in place of the epochs that it cannot count.
        epochs = state.num_train_epochs if state.num_train_epochs <= state.max_steps else 1
        kept = math.ceil(steps / state.save_steps if by_steps else steps / state.max_steps * epochs)
        if args.save_total_limit and args.save_total_limit > 0:
            # The new one is written before an old one goes, and those that are there now make room in their turn.
            kept = min(kept, max(1, args.save_total_limit + 1 - len(checkpoints_in(folder))))
        needed, free = self.once + kept * self.each, shutil.disk_usage(folder).free
        if needed <= free:
            return []
        message = f"{kept} checkpoint(s) at a time will take about {size(needed)}, and {folder} has {size(free)} free."
        fix = "Free some space, or set save_total_limit, slim_checkpoints=True or save_only_model."
        return [Finding("disk-space", "warning", message, fix)]
