"""The module that reaches into Trainer to read or wrap it. A test fails by name when anything listed here moves."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from transformers.trainer import Trainer
from transformers.trainer_callback import TrainerCallback

from ..engines import engine_of
from ..findings import FreezeError
from ..models.patching import Patch, around, around_every
from ..versions import installed

Step = Callable[..., Any]  # one of Trainer's own methods, bound
Action = Callable[[], object]

# Our name for each step of a run, and the method of Trainer that takes it.
STEPS = {
    "place_model": "_move_model_to_device",
    "loop": "_inner_training_loop",  # starts with the final model, before the optimizer and any wrapper
    "create_optimizer": "create_optimizer",
    "get_batch_samples": "get_batch_samples",
    "training_step": "training_step",
    "compute_loss": "compute_loss",
    "log": "log",
    "evaluation_loop": "evaluation_loop",
    "prediction_step": "prediction_step",
    "save_checkpoint": "_save_checkpoint",
    "write_model": "_save",
    "load_checkpoint": "_load_from_checkpoint",
    "load_optimizer": "_load_optimizer_and_scheduler",
    "load_best": "_load_best_model",
    "push_checkpoint": "_push_from_checkpoint",
    "push_model": "push_to_hub",
}
# The methods that a subclass may replace without running between a step's or an evaluation's batches.
METHODS_APART_FROM_BATCHES = frozenset(
    """__init__ train _inner_training_loop evaluate predict _evaluate log log_metrics _maybe_log_save_evaluate
    create_optimizer create_scheduler create_optimizer_and_scheduler get_decay_parameter_names
    get_optimizer_cls_and_kwargs get_train_dataloader get_eval_dataloader get_test_dataloader _get_dataloader
    _get_train_sampler _get_eval_sampler _prepare_dataset _remove_unused_columns _set_signature_columns_if_needed
    _clip_grad_norm _get_grad_norm _get_learning_rate _move_model_to_device add_callback save_model save_state
    save_metrics _save _save_checkpoint _save_optimizer_and_scheduler _save_rng_state _load_from_checkpoint
    _load_optimizer_and_scheduler _load_rng_state _load_best_model _rotate_checkpoints _push_from_checkpoint
    push_to_hub create_model_card""".split()
)
# These steps are functions of Trainer's module, or in transformers 4 perhaps private methods of the same name.
FUNCTION_STEPS = {"load_engine": "deepspeed_load_checkpoint", "rotate": "rotate_checkpoints"}


def callbacks_of(trainer: Trainer) -> list[TrainerCallback]:
    """The Trainer's live list of callbacks."""
    return trainer.callback_handler.callbacks


def around_every_trainer(step: str, wrapper: Callable[..., Any]) -> Patch | None:
    """Route a step or a public method of every Trainer through `wrapper(original, trainer, ...)`.

    None if this release's Trainer lacks it; a run that needs it is refused later, with the reason.
    """
    method = STEPS.get(step, step)
    return around_every(Trainer, method, wrapper) if hasattr(Trainer, method) else None


@contextmanager
def placing_after(trainer: Trainer, prepare: Action) -> Iterator[None]:
    """Around Trainer.__init__: hold the model's move to its device back until `prepare` has run.

    Trainer places the model before it has its callbacks and its data, which `prepare` needs. Both happen just before
    the user's on_init_end, which so still finds the model placed.
    """
    pending = [prepare]

    def run_pending() -> None:
        while pending:
            pending.pop(0)()

    def on_init_end(original: Step, *args: Any, **kwargs: Any) -> Any:
        run_pending()
        return original(*args, **kwargs)

    def add_callback(original: Step, callback: TrainerCallback) -> None:
        # This is our first chance at the handler: Trainer adds its printer as soon as it has one.
        undo.enter_context(around(trainer.callback_handler, "on_init_end", on_init_end))
        original(callback)

    with ExitStack() as undo:
        undo.enter_context(around(trainer, STEPS["place_model"], partial(_hold_back, pending)))
        undo.enter_context(around(trainer, "add_callback", add_callback))
        yield
    run_pending()


def before_placing_reference(trainer: Trainer, prepare: Action) -> None:
    """Run `prepare` just before a trainer of TRL's moves its reference model, which is after Trainer.__init__."""
    if not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__):
        return

    def prepare_model(original: Step, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        is_reference = model is getattr(trainer, "ref_model", None)
        if is_reference or model is trainer.model:
            patch.remove()
        if is_reference:
            prepare()
        return original(model, *args, **kwargs)

    patch = around(trainer.accelerator, "prepare_model", prepare_model)


def _hold_back(held: list[Action], original: Step, *args: Any, **kwargs: Any) -> None:
    """Put a call on a list, in place of making it."""
    held.append(partial(original, *args, **kwargs))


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
    eval_dataset = property(attrgetter("_trainer.eval_dataset"))
    collator = property(attrgetter("_trainer.data_collator"))
    callbacks = property(lambda self: callbacks_of(self._trainer))
    dataset = property(attrgetter("_trainer.train_dataset"))

    def __init__(self, trainer: Trainer) -> None:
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
        """The scheduler if the user made it, or else None."""
        return None if getattr(self._trainer, "_created_lr_scheduler", False) else self.scheduler

    @property
    def text_tokenizer(self) -> Any:
        """The tokenizer that Trainer will save, or None. A processor holds its own."""
        given = self.tokenizer or getattr(self.collator, "tokenizer", None)
        tokenizer = getattr(given, "tokenizer", given)
        return tokenizer if hasattr(tokenizer, "added_tokens_decoder") else None

    @property
    def bare_optimizer(self) -> Any:
        """The optimizer inside accelerate's wrappers, or None if there is none yet."""
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer

    @property
    def optimizer_to_make(self) -> tuple[type, dict[str, Any]] | None:
        """The class and the keywords that the user gave in place of the `optim` argument, if any."""
        return self._trainer.optimizer_cls_and_kwargs

    @property
    def reference_model(self) -> nn.Module | None:
        """The second model of TRL's preference trainers, if there is one."""
        reference = getattr(self._trainer, "ref_model", None)
        return reference if isinstance(reference, nn.Module) else None

    @property
    def spans_devices(self) -> bool:
        """Whether one process drives several GPUs, by DataParallel or a device map."""
        return bool(self.args.n_gpu > 1 or self._trainer.is_model_parallel)

    @property
    def is_compiled(self) -> bool:
        if self.accelerator.state.dynamo_plugin.backend.value != "NO":
            return True
        return any(name.endswith("_orig_mod") for name, _ in self.model.named_modules())

    @property
    def is_first_on_machine(self) -> bool:
        return bool(self.args.local_process_index == 0)

    @property
    def batch_size(self) -> int:
        """The samples in a micro-batch of this process, which a resume may have taken from its checkpoint."""
        return int(self._trainer._train_batch_size)

    def checkpoint_folder(self, trial: object) -> Path:
        """Where this step's checkpoint goes."""
        return Path(self._trainer._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")

    @contextmanager
    def around(self, **wrappers: Callable[..., Any]) -> Iterator[None]:
        """Route each named step through `wrapper(original, *args, **kwargs)`."""
        with ExitStack() as undo:
            for step, wrapper in wrappers.items():
                owner, name = self._place_of(step)
                undo.enter_context(around(owner, name, wrapper))
            yield

    def _place_of(self, step: str) -> tuple[object, str]:
        """The Trainer or its module, whichever has this step, and the step's name there."""
        if step in STEPS:
            return self._trainer, STEPS[step]
        function = FUNCTION_STEPS[step]
        if hasattr(Trainer, f"_{function}"):
            return self._trainer, f"_{function}"
        return sys.modules[Trainer.__module__], function

    def before_event(self, event: str, action: Action) -> Patch:
        """Have `action` called before any callback hears of this event."""

        def call_event(original: Step, *args: Any, **kwargs: Any) -> Any:
            action()
            return original(*args, **kwargs)

        return around(self._trainer.callback_handler, event, call_event)

    def during_event(self, event: str, context: Callable[[], AbstractContextManager[Any]]) -> Patch:
        """Have all callbacks hear of this event inside a context."""

        def call_event(original: Step, *args: Any, **kwargs: Any) -> Any:
            with context():
                return original(*args, **kwargs)

        return around(self._trainer.callback_handler, event, call_event)

    @contextmanager
    def listening(self, callback: TrainerCallback) -> Iterator[None]:
        """Add a callback for the length of a block. It is last in line, so it sees what the user's callbacks did."""
        callbacks_of(self._trainer).append(callback)
        try:
            yield
        finally:
            self._trainer.remove_callback(callback)

    @contextmanager
    def holding_back(self) -> Iterator[list[Action]]:
        """Collect Trainer's pushes and its deletion of old checkpoints, to be carried out later or not at all."""
        held: list[Action] = []
        hold_back = partial(_hold_back, held)
        with self.around(push_checkpoint=hold_back, push_model=hold_back, rotate=hold_back):
            yield held
