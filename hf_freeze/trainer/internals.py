"""The one module that reaches into Trainer. A test fails by name when anything listed here moves."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from operator import attrgetter
from pathlib import Path
from typing import Any

from torch import nn
from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback

from ..engines import engine_of
from ..findings import FreezeError
from ..models.adapters import has_adapters
from ..models.patching import around
from ..models.tree import pretrained_models
from ..versions import installed

# Our name for each step of a run, and the method of Trainer that takes it.
STEPS = {
    "place_model": "_move_model_to_device",
    "loop": "_inner_training_loop",  # starts with the final model, before the optimizer and any wrapper
    **{name: name for name in ("create_optimizer", "training_step", "compute_loss", "log")},
    **{name: name for name in ("get_batch_samples", "evaluation_loop", "prediction_step")},
    "save_checkpoint": "_save_checkpoint",
    "write_model": "_save",
    "load_checkpoint": "_load_from_checkpoint",
    "load_optimizer": "_load_optimizer_and_scheduler",
    "load_best": "_load_best_model",
    "push_checkpoint": "_push_from_checkpoint",
    "push_model": "push_to_hub",
}
# These are functions of Trainer's module, or in transformers 4 perhaps private methods.
FUNCTION_STEPS = {"load_engine": "deepspeed_load_checkpoint", "rotate": "rotate_checkpoints"}
trainer_module = sys.modules[Trainer.__module__]
callbacks_of = attrgetter("callback_handler.callbacks")
# The losses in these modules read the logits only where there is a label or a mask, and nothing else.
_KNOWN_LOSSES = ("transformers.", "peft.", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer")
_MARK = "_hf_freeze_entry"


def install_entry_points(**wrappers: Callable[..., Any]) -> None:
    """Route Trainer's methods through `wrapper(original, trainer, ...)`, once.

    Callbacks cannot do this job: none is called between model_init and the optimizer, or around a save.
    """
    for step, wrapper in wrappers.items():
        original = getattr(Trainer, name := STEPS.get(step, step), None)
        if original and not getattr(original, _MARK, False):
            setattr(Trainer, name, _entry_point(original, wrapper))


def _entry_point(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    method = wraps(original)(lambda self, *args, **kwargs: wrapper(partial(original, self), self, *args, **kwargs))
    setattr(method, _MARK, True)
    return method


@contextmanager
def placing_after(trainer: Any, prepare: Callable[[], None]) -> Iterator[None]:
    """Around Trainer.__init__, which places the model before it has its callbacks and its data."""
    pending = [prepare]

    def finish(on_init_end: Callable[..., Any] = lambda: None, *args: Any, **kwargs: Any) -> Any:
        while pending:
            pending.pop(0)()
        return on_init_end(*args, **kwargs)

    def add_callback(add: Callable[[Any], None], callback: Any) -> None:
        # Trainer adds its printer as soon as it has the handler. The user's on_init_end still finds the model placed.
        undo.enter_context(around(trainer.callback_handler, "on_init_end", finish))
        add(callback)

    with ExitStack() as undo:
        undo.enter_context(around(trainer, STEPS["place_model"], partial(_hold_back, pending)))
        undo.enter_context(around(trainer, "add_callback", add_callback))
        yield
    finish()


def _hold_back(held: list[Callable[[], Any]], original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    held.append(partial(original, *args, **kwargs))


def _overrides(trainer: Any, *methods: str) -> bool:
    return any(getattr(type(trainer), name) is not getattr(Trainer, name) for name in methods)


class TrainerAccess:
    """What the rest of the package may know of a Trainer, and do to it."""

    args = property(attrgetter("_trainer.args"))
    accelerator = property(attrgetter("_trainer.accelerator"))
    model = property(attrgetter("_trainer.model"))
    wrapped = property(attrgetter("_trainer.model_wrapped"))
    state = property(attrgetter("_trainer.state"))
    optimizer = property(attrgetter("_trainer.optimizer"))
    scheduler = property(attrgetter("_trainer.lr_scheduler"))
    tokenizer = property(attrgetter("_trainer.processing_class"))
    collator = property(attrgetter("_trainer.data_collator"))
    eval_dataset = property(attrgetter("_trainer.eval_dataset"))
    dataset = property(attrgetter("_trainer.train_dataset"))

    def __init__(self, trainer: Any) -> None:
        missing = [method for method in (*STEPS.values(), "_get_output_dir") if not hasattr(trainer, method)]
        if missing:
            raise FreezeError(
                f"hf_freeze does not support transformers {installed('transformers')}: its Trainer has no "
                f"{', '.join(missing)}. Upgrade hf_freeze, or install an earlier transformers."
            )
        self._trainer = trainer
        self.engine = engine_of(trainer.accelerator)

    @property
    def own_scheduler(self) -> Any:
        """The scheduler, if the user made it."""
        return None if getattr(self._trainer, "_created_lr_scheduler", False) else self.scheduler

    @property
    def spans_devices(self) -> bool:
        """One process drives several GPUs, by DataParallel or a device map."""
        return bool(self.args.n_gpu > 1 or self._trainer.is_model_parallel)

    @property
    def is_compiled(self) -> bool:
        by_accelerate = self.accelerator.state.dynamo_plugin.backend.value != "NO"
        return by_accelerate or any(name.endswith("_orig_mod") for name, _ in self.model.named_modules())

    @property
    def is_first_on_machine(self) -> bool:
        return bool(self.args.local_process_index == 0)

    @property
    def makes_own_scheduler(self) -> bool:
        return _overrides(self._trainer, "create_scheduler", "create_optimizer_and_scheduler")

    @property
    def has_known_loss(self) -> bool:
        """Ask before the loss is wrapped."""
        owners = [self._trainer, self.model, *pretrained_models(self.model).values()]
        kinds = (kind for owner in owners for kind in type(owner).__mro__ if kind is not nn.Module)
        own = [kind for kind in kinds if not kind.__module__.startswith(_KNOWN_LOSSES)]
        steps = (name for kind in own for name in vars(kind) if re.search("loss|forward|_step$", name))
        assigned = (
            vars(owner).get(name)
            for owner in owners
            for name in ("compute_loss", "compute_loss_func", "_loss_function")
        )
        return not any(steps) and not any(assigned)

    @property
    def chunks_its_loss(self) -> bool:
        """TRL's trainers do, unless they are given a loss that needs the logits."""
        homes = (sys.modules.get(kind.__module__) for kind in type(self._trainer).__mro__)
        can = (
            any(hasattr(home, "add_fused_lm_head") for home in homes)
            or getattr(self.args, "loss_type", "") == "chunked_nll"
        )
        return can and not (self._trainer.compute_loss_func or self.args.label_smoothing_factor)

    @property
    def predicts_its_own_way(self) -> bool:
        return _overrides(self._trainer, "prediction_step")

    @property
    def saves_its_own_way(self) -> bool:
        return _overrides(self._trainer, "save_model", STEPS["write_model"])

    @property
    def saves_every_weight(self) -> bool:
        """A subclass or a wrapper module may leave things out of a save on purpose."""
        return not self.saves_its_own_way and ("" in pretrained_models(self.model) or has_adapters(self.model))

    def checkpoint_folder(self, trial: Any) -> Path:
        return Path(self._trainer._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")

    @contextmanager
    def around(self, **wrappers: Callable[..., Any]) -> Iterator[None]:
        """Route each named step through `wrapper(original, *args, **kwargs)`."""
        with ExitStack() as undo:
            for step, wrapper in wrappers.items():
                in_module = step in FUNCTION_STEPS and not hasattr(Trainer, f"_{FUNCTION_STEPS[step]}")
                name = STEPS.get(step) or ("" if in_module else "_") + FUNCTION_STEPS[step]
                undo.enter_context(around(trainer_module if in_module else self._trainer, name, wrapper))
            yield

    @contextmanager
    def listening(self, callback: TrainerCallback) -> Iterator[None]:
        """Last in line, so that it sees what the user's callbacks did."""
        with ExitStack() as undo:
            callbacks_of(self._trainer).append(callback)
            undo.callback(self._trainer.remove_callback, callback)
            yield

    @contextmanager
    def holding_back(self) -> Iterator[list[Callable[[], Any]]]:
        """Collect Trainer's pushes and its deletion of old checkpoints, to be carried out later or not at all."""
        held: list[Callable[[], Any]] = []
        with self.around(**dict.fromkeys(("push_checkpoint", "push_model", "rotate"), partial(_hold_back, held))):
            yield held
