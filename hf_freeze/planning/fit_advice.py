"""What an estimate means for the user: findings about the run, and how many layers to freeze."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..config.dialect import option, setting
from ..config.parsing import AUTO
from ..config.settings import OffloadVerdict, RunSettings
from ..findings import Finding, FreezeError
from ..freezing.spacing import is_short_tail
from ..text import size, some
from . import auto
from .hardware import Machine
from .memory.memory_estimate import Estimator
from .memory.memory_margins import comfortable_limit
from .memory.quantized_bytes import can_stream
from .memory.run_memory import Estimate
from .memory.sharded_states import without_offload
from .recipes.drafts import EIGHT_BIT

_OTHER_RECIPES = "`hf-freeze plan` ranks other recipes, with LoRA and streaming"


def offload_verdict(estimator: Estimator, settings: RunSettings, n: int, limit: int) -> OffloadVerdict | None:
    """Say whether the run would fit without its offload, and if not, at which N. None if it offloads nothing."""
    if not (settings.offloaded("optimizer") or settings.offloaded("param")):
        return None
    on_device = without_offload(settings)
    if estimator.estimate(on_device, n).total <= comfortable_limit(settings, limit):
        return OffloadVerdict(fits_without=True, n_without=None)
    saved = _host_saved_by_streaming(estimator, settings, n, limit)
    return OffloadVerdict(False, _n_with_room(estimator, on_device, limit), saved)


def _host_saved_by_streaming(estimator: Estimator, settings: RunSettings, n: int, limit: int) -> int:
    """How much less of the host the run would take with stream_weights and no engine. 0 if that would not fit."""
    if (settings.world_size or 1) > 1 or settings.compiles or not can_stream(estimator.quantization):
        return 0
    streamed = estimator.with_options(stream_weights=True)
    plain = replace(settings, deepspeed=None, fsdp=None).with_arguments(gradient_checkpointing=True)
    try:
        estimate = streamed.estimate(plain, n)
    except FreezeError:  # such a run would be refused
        return 0
    if estimate.total > comfortable_limit(plain, limit):
        return 0
    frozen = streamed.storage(plain, n).stream.n_bytes
    needed = streamed.host_training(plain, n).n_bytes + frozen
    return max(0, estimator.estimate(settings, n).host_bytes - needed)


def _n_with_room(estimator: Estimator, settings: RunSettings, limit: float) -> int | None:
    """The N that "auto" would choose, unless the run would then fit only narrowly."""
    n = auto.smallest_n(estimator, settings, limit)
    return n if n is not None and estimator.fits(settings, n, comfortable_limit(settings, limit)) else None


def how_to_fit(estimator: Estimator, settings: RunSettings, limit: float) -> str:
    """Advise how to fit in `limit` bytes by FreezeTopN's arguments alone, for a model that is loaded already."""
    n = _n_with_room(estimator, settings, limit)
    if n is None:
        return f"Freezing alone is not enough. {_OTHER_RECIPES}."
    last_layers = estimator.select(n)
    how_to_freeze_n = f"{n} layers: {option(f'FreezeTopN({n})', freeze_top_layers=n)}."
    if not is_short_tail(estimator.model, last_layers):
        return f"Freeze {how_to_freeze_n}"

    first, k = auto.choose(estimator.with_options(n=AUTO, train_every=AUTO), settings, limit)
    spread_out = estimator.with_options(train_every=k).select(first)
    # Spaced layers were measured to learn more than the last layers only when about as many of them train.
    if len(spread_out.trainable_layers) < max(2, 0.75 * len(last_layers.trainable_layers)):
        return f"{_OTHER_RECIPES}. For a run that learns less than those, freeze {how_to_freeze_n}"
    spacing = option(f"FreezeTopN({first}, train_every={k})", freeze_top_layers=first, freeze_train_every=k)
    return (
        f"Space the trainable layers: {spacing}. {_OTHER_RECIPES}. "
        f"For a faster step that learns less, freeze {how_to_freeze_n}"
    )


def fit_findings(
    estimator: Estimator, settings: RunSettings, estimate: Estimate, machine: Machine, fix: Callable[[], str]
) -> Iterator[Finding]:
    """Yield a warning for each way that the run may not fit the machine. `fix` is called only if it is needed."""
    limit = machine.gpu
    gaps = estimator.not_modelled(settings)
    need = f"With {estimate.n} layers frozen this run is predicted to need {size(estimate.total)} on each device"
    if estimate.loading_bytes == estimate.peak_tensor_bytes:
        dtype = "in fp32 " if estimator.loading.dtype == "float32" else ""
        need = f"Before anything is frozen, loading the model {dtype}needs {size(estimate.total)} on each device"
    if gaps:
        message = f"{need}, of {size(limit)}. That leaves out what is not modelled: {some(gaps, 9)}."
        yield Finding("not-modelled", "warning", message)
    elif estimate.total > limit:
        yield Finding("does-not-fit", "warning", f"{need}, and will not fit in {size(limit)}.", fix())
    if comfortable_limit(settings, limit) < estimate.total <= limit:
        message = f"{need}, {estimate.total / limit:.0%} of {size(limit)}. That is narrow: such runs have run out."
        yield Finding("narrow-fit", "warning", message, fix())
    if machine.host is not None and estimate.host_bytes > machine.host:
        message = (
            f"What is kept on the host needs {size(estimate.host_bytes)} of memory; there is {size(machine.host)}."
        )
        if estimator.options.stream_weights:
            fix_for_host = f"Freeze more layers, or pass {setting(optim=EIGHT_BIT)}."
        else:
            fix_for_host = "Freeze more layers, offload less, or offload to NVMe."
        yield Finding("host-memory", "warning", message, fix_for_host)
