"""One description of a run's effective settings, for the linter and the planner."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..findings import Finding, FreezeError, Severity
from .parsing import positive_int
from .stepping import Stepping, stepping_by_name
from .tasks import SFT, Task
from .trainer_arguments import DEFAULTS
from .values import lookup, number, truth

_MAX_PATTERN_LENGTH = 4096  # more layers than any model has


@dataclass(frozen=True)
class ModelFacts:
    """What the lint rules need to know about the model."""

    trainable_dtypes: frozenset[str]
    keeps_small_updates: bool = False  # in bf16 too, by stochastic rounding or by masters
    typical_weight: float = 0.0135  # the median magnitude at the usual initial deviation of 0.02
    partitioned_at_load: bool | None = None  # by ZeRO-3; None if unknown
    n_bytes: int = 0


@dataclass(frozen=True)
class OffloadVerdict:
    """The planner's answer to whether a run that offloads would fit without offload."""

    fits_without: bool
    n_without: int | None  # the fewest frozen layers with which it would
    host_saved_by_streaming: int = 0  # in bytes, if stream_weights would fit in the engine's place


@dataclass(frozen=True)
class RunSettings:
    """A run's Trainer arguments, its DeepSpeed or FSDP config, and where each setting was written."""

    arguments: Mapping[str, Any] = field(default_factory=dict)  # only those that are known
    typed_by_user: bool = False  # they came as flags, so even one at its default was meant
    deepspeed: Mapping[str, Any] | None = None
    fsdp: Mapping[str, Any] | None = None  # keys without their "fsdp_" prefix
    is_launcher_known: bool = True  # if not, it may bring DeepSpeed or FSDP that these settings do not show
    world_size: int | None = None
    data_parallel: bool = False  # one process drives several GPUs through nn.DataParallel
    ranks_per_machine: int | None = None
    checkpointed_by_hand: tuple[bool, ...] = ()  # for each layer, where the model has some switched off
    task: Task = SFT
    eval_batch_size: int = 0  # in a planned run that evaluates
    padded: bool = False  # a batch of several samples mixes lengths
    chunked_loss: bool = False  # TRL computes the loss in chunks, without the full logits
    is_admitted: bool = True  # no code of the user's keeps the batches from sharing a streamed layer's copy
    old_gpu: bool = False  # before Ampere: no bf16, and no flash attention
    not_modelled: tuple[str, ...] = ()  # what bears on memory in ways that the planner does not know
    total_steps: int | None = None
    rate_curve: Sequence[float] | None = None  # the user's own scheduler, sampled evenly over the run
    own_stepping: Stepping | None = None  # of an optimizer that does not come from the `optim` argument
    model: ModelFacts | None = None
    offload_verdict: OffloadVerdict | None = None
    places: Mapping[str, tuple[str, int | None]] = field(default_factory=dict)  # where each dotted key was written
    spellings: Mapping[str, str] = field(default_factory=dict)  # accelerate's own name for a DeepSpeed key

    def argument(self, name: str) -> Any:
        """Return one of Trainer's arguments, or its default if the run does not give it."""
        return self.arguments.get(name, DEFAULTS[name])

    def with_arguments(self, **changes: object) -> "RunSettings":
        """Return a copy with some of Trainer's arguments changed."""
        return replace(self, arguments={**self.arguments, **changes})

    @property
    def sequences_per_batch(self) -> int:
        """The sequences that train in one micro-batch of one rank."""
        return int(self.argument("per_device_train_batch_size") * self.task.sequences)

    @property
    def may_sweep(self) -> bool:
        """Whether batches can share a streamed layer's copy."""
        return self.is_admitted and self.task.has_known_inputs

    @property
    def is_swept(self) -> bool:
        """Whether a step's micro-batches go through streamed layers together, and backward too."""
        return self.may_sweep and bool(self.argument("gradient_accumulation_steps") > 1)

    @property
    def samples_per_step(self) -> int:
        """The samples in one optimizer step of one rank."""
        return int(self.argument("per_device_train_batch_size") * self.argument("gradient_accumulation_steps"))

    def ds(self, key: str) -> Any:
        """Return the value at a dotted key of the DeepSpeed config, or None."""
        return lookup(self.deepspeed, key)

    def zero(self, key: str) -> Any:
        """Return a ZeRO option, whether it is written with or without the prefix "stage3_"."""
        value = self.ds(f"zero_optimization.stage3_{key}")
        if value is None:
            value = self.ds(f"zero_optimization.{key}")
        return value

    @property
    def zero_stage(self) -> int:
        """The ZeRO stage, which is 0 without DeepSpeed."""
        if self.ds("zero_optimization") is True:  # DeepSpeed's old shorthand
            return 1
        stage = self.zero("stage")
        if stage == "auto":  # accelerate's default
            return 2
        return int(number(stage) or 0)

    @property
    def saves_whole_weights(self) -> bool:
        """False if ZeRO-3 will save its shards without gathering them."""
        if self.zero_stage != 3:
            return True
        gathers = truth(self.zero("gather_16bit_weights_on_model_save"))
        gathers_by_old_name = truth(self.zero("gather_fp16_weights_on_model_save"))
        return gathers or gathers_by_old_name

    @property
    def precision(self) -> str | None:
        """The mixed precision that Trainer or DeepSpeed is set to: "bf16", "fp16" or None."""
        for name in ("bf16", "fp16"):
            if truth(self.ds(f"{name}.enabled")) or self.argument(name):
                return name
        return None

    @property
    def has_engines_masters(self) -> bool:
        """Whether the engine keeps fp32 masters: DeepSpeed does, and FSDP in mixed precision on several processes."""
        fsdp_upcasts = self.fsdp is not None and self.world_size != 1 and self.precision is not None
        return self.deepspeed is not None or fsdp_upcasts

    @property
    def stepping(self) -> Stepping:
        """How the run's optimizer can be stepped."""
        return self.own_stepping or stepping_by_name(self.argument("optim"), self.argument("optim_args"))

    @property
    def checkpointing(self) -> bool:
        """Whether Trainer or FSDP turns gradient checkpointing on."""
        by_trainer = self.argument("gradient_checkpointing") or self.argument("activation_checkpointing")
        by_fsdp = truth(lookup(self.fsdp, "activation_checkpointing"))
        return bool(by_trainer or by_fsdp)

    def _dict_argument(self, name: str) -> Mapping[str, Any]:
        """Return an argument that is a dict. From a command line it comes as JSON."""
        given = self.argument(name) or {}
        try:
            return dict(json.loads(given) if isinstance(given, str) else given)
        except (ValueError, TypeError, RecursionError) as error:
            raise FreezeError(f"--{name} takes a JSON object, not {given!r}.") from error

    @property
    def checkpointing_keywords(self) -> Mapping[str, Any]:
        """The keywords for gradient checkpointing, under either of Trainer's names for them."""
        keywords = self._dict_argument("activation_checkpointing_kwargs")
        return keywords or self._dict_argument("gradient_checkpointing_kwargs")

    @property
    def checkpoint_pattern(self) -> tuple[bool, ...]:
        """Whether each layer is checkpointed, as a pattern that repeats: (True, False) is every other layer."""
        if not self.checkpointing:
            return (False,)
        every = positive_int(self.checkpointing_keywords.get("every_n_layers", 1), "every_n_layers")
        if self.checkpointed_by_hand:
            return self.checkpointed_by_hand
        n_skipped = min(every, _MAX_PATTERN_LENGTH) - 1
        return (True,) + (False,) * n_skipped

    @property
    def fused_loss(self) -> str | None:
        """The library that computes the loss without the full logits: "TRL", "Liger" or None."""
        liger_fuses = self._dict_argument("liger_kernel_config").get("fused_linear_cross_entropy", True)
        if self.chunked_loss:
            return "TRL"
        if liger_fuses and self.argument("use_liger_kernel"):
            return "Liger"
        return None

    @property
    def compiles(self) -> bool:
        """Whether the run uses torch.compile, which naming a backend or a mode also turns on."""
        return any(self.argument(name) for name in ("torch_compile", "torch_compile_backend", "torch_compile_mode"))

    def offloads(self, what: str) -> dict[str, str]:
        """Return the config keys that ask to offload `what` ("optimizer" or "param"), each mapped to "cpu" or "nvme".

        The engine may ignore them: `offloaded` says whether they take effect.
        """
        device_by_key = {}
        device = str(self.zero(f"offload_{what}.device")).lower()
        if device in ("cpu", "nvme"):
            device_by_key[f"zero_optimization.offload_{what}.device"] = device

        deprecated_keys = ["cpu_offload"] if what == "optimizer" else ["cpu_offload_param", "cpu_offload_params"]
        for key in deprecated_keys:
            if truth(self.zero(key)):
                device_by_key[f"zero_optimization.{key}"] = "cpu"

        # FSDP offloads weights and optimizer state together.
        for key in ("offload_params", "cpu_offload"):
            if truth(lookup(self.fsdp, key)):
                device_by_key[key] = "cpu"
        return device_by_key

    def offloaded(self, what: str) -> bool:
        """Whether `what` ("optimizer" or "param") is really offloaded: a key asks for it, and the engine obeys.

        FSDP always does. ZeRO offloads the optimizer from stage 1, and the parameters only at stage 3.
        """
        needed_stage = 1 if what == "optimizer" else 3
        can_offload = self.fsdp is not None or self.zero_stage >= needed_stage
        return can_offload and bool(self.offloads(what))

    def spelling(self, key: str) -> str:
        """Return a key as the user's file names it."""
        return self.spellings.get(key, key)

    def finding(self, code: str, severity: Severity, key: str | None, message: str, fix: str) -> Finding:
        """Build a finding that points to where `key` was written, or else to the closest block around it.

        The key "" is the whole file, a --flag is that key in a job's file, and None is no place at all.
        """
        if key is None:
            return Finding(code, severity, message, fix)
        while key and key not in self.places and not key.startswith("--"):
            key, _, _ = key.rpartition(".")
        file, line = self.places.get(key, (None, None))
        return Finding(code, severity, message, fix, file, line)


SettingsAndFindings = tuple[RunSettings, list[Finding]]
