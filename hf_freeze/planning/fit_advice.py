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
from .fitting import Fit, Trial
from .hardware import Machine
from .memory.memory_estimate import Estimator
from .memory.quantized_bytes import can_stream
from .memory.sharded_states import without_offload
from .recipes.drafts import EIGHT_BIT

_OTHER_RECIPES = "`hf-freeze plan` ranks other recipes, with LoRA and streaming"


def offload_verdict(estimator: Estimator, settings: RunSettings, n: int, limit: int) -> OffloadVerdict | None:
    """Say whether the run would fit without its offload, and if not, at which N. None if it offloads nothing."""
    if not (settings.offloaded("optimizer") or settings.offloaded("param")):
        return None
    on_device = Trial(estimator, without_offload(settings), n, Machine(limit))
    if on_device.fits():
        return OffloadVerdict(fits_without=True, n_without=None)
    return OffloadVerdict(False, _n_with_room(on_device), _host_saved_by_streaming(estimator, settings, n, limit))


def _host_saved_by_streaming(estimator: Estimator, settings: RunSettings, n: int, limit: int) -> int:
    """How much less of the host the run would take with stream_weights and no engine. 0 if that would not fit."""
    if (settings.world_size or 1) > 1 or settings.compiles or not can_stream(estimator.quantization):
        return 0
    streamed = estimator.with_options(stream_weights=True)
    plain = replace(settings, deepspeed=None, fsdp=None).with_arguments(gradient_checkpointing=True)
    try:
        if not Trial(streamed, plain, n, Machine(limit)).fits():
            return 0
    except FreezeError:  # such a run would be refused
        return 0
    frozen = streamed.storage(plain, n).stream.n_bytes
    needed = streamed.host_training(plain, n).n_bytes + frozen
    return max(0, estimator.estimate(settings, n).host_bytes - needed)


def _n_with_room(run: Trial) -> int | None:
    """The N that "auto" would choose, unless the run would then fit only narrowly."""
    n = auto.smallest_n(run)
    return n if n is not None and replace(run, n=n).fits() else None


def how_to_fit(estimator: Estimator, settings: RunSettings, limit: float) -> str:
    """Advise how to fit in `limit` bytes by FreezeTopN's arguments alone, for a model that is loaded already."""
    run = Trial(estimator, settings, 0, Machine(int(limit)))
    n = _n_with_room(run)
    if n is None:
        return f"Freezing alone is not enough. {_OTHER_RECIPES}."
    last_layers = estimator.select(n)
    how_to_freeze_n = f"{n} layers: {option(f'FreezeTopN({n})', freeze_top_layers=n)}."
    if not is_short_tail(estimator.model, last_layers):
        return f"Freeze {how_to_freeze_n}"

    first, k = auto.choose(replace(run, estimator=estimator.with_options(n=AUTO, train_every=AUTO)))
    spread_out = estimator.with_options(train_every=k).select(first)
    # Spaced layers were measured to learn more than the last layers only when about as many of them train.
    if len(spread_out.trainable_layers) < max(2, 0.75 * len(last_layers.trainable_layers)):
        return f"{_OTHER_RECIPES}. For a run that learns less than those, freeze {how_to_freeze_n}"
    spacing = option(f"FreezeTopN({first}, train_every={k})", freeze_top_layers=first, freeze_train_every=k)
    return (
        f"Space the trainable layers: {spacing}. {_OTHER_RECIPES}. "
        f"For a faster step that learns less, freeze {how_to_freeze_n}"
    )


def fit_findings(run: Trial, fix: Callable[[], str]) -> Iterator[Finding]:
    """Yield a warning for each way that the run may not fit the machine. `fix` is called only if it is needed."""
    estimator, estimate, limit = run.estimator, run.estimate, run.machine.gpu
    gaps = estimator.not_modelled(run.settings)
    need = f"With {estimate.n} layers frozen this run is predicted to need {size(estimate.total)} on each device"
    if estimate.loading_bytes == estimate.peak_tensor_bytes:
        dtype = "in fp32 " if estimator.loading.dtype == "float32" else ""
        need = f"Before anything is frozen, loading the model {dtype}needs {size(estimate.total)} on each device"
    if gaps:
        message = f"{need}, of {size(limit)}. That leaves out what is not modelled: {some(gaps, 9)}."
        yield Finding("not-modelled", "warning", message)
    elif run.on_gpu is Fit.NO:
        yield Finding("does-not-fit", "warning", f"{need}, and will not fit in {size(limit)}.", fix())
    if run.on_gpu is Fit.NARROWLY:
        message = f"{need}, {estimate.total / limit:.0%} of {size(limit)}. That is narrow: such runs have run out."
        yield Finding("narrow-fit", "warning", message, fix())
    if run.on_host is Fit.NO:
        yield _host_finding(run)


def _host_finding(run: Trial) -> Finding:
    needed, host, at_a_save = run.estimate.host_bytes, run.machine.host or 0, run.estimate._host_bytes_at_a_save
    message = f"What is kept on the host needs {size(needed)} of memory; there is {size(host)}."
    if run.estimator.options.stream_weights:
        fix = f"Freeze more layers, or pass {setting(optim=EIGHT_BIT)}."
    elif at_a_save and needed - at_a_save <= host:
        message = f"At a save, the run needs {size(needed)} of the host's memory; there is {size(host)}."
        if run.settings.deepspeed is not None and run.settings.zero_stage < 3:
            fix = "Each rank copies the whole model there. Under ZeRO-3 only the first does."
        else:
            fix = "Use a host with more, or give it that much swap space."
    else:
        fix = "Freeze more layers, offload less, or offload to NVMe."
    return Finding("host-memory", "warning", message, fix)
