"""The planner under Trainer: "auto", a warning before a run that will not fit, and advice after one that did not."""

from dataclasses import replace

from ..checkpoints.record import Record
from ..config.options import FreezeOptions
from ..config.parsing import AUTO
from ..config.settings import OffloadVerdict, RunSettings
from ..engines import ranks
from ..findings import Finding, FreezeError, say
from ..models.tree import parameters_by_name
from ..planning import advice, hardware
from ..planning.estimate import Estimator
from ..planning.live import estimator_for, sequence_lengths
from ..planning.plan import AUTO_MARGIN
from ..text import cause, size
from .context import Context
from .described import describe_run

# After a real out-of-memory error, aim at least this far below what was predicted for the run that failed.
_STEP_BELOW_FAILURE = 0.85


class Planner:
    def __init__(self, context: Context) -> None:
        self.context, self.handle, self.options = context, context.handle, context.freezing
        self.request = self.options or FreezeOptions(0)
        self.limit = self.options.gpu_memory if self.options else None
        if self.limit is None and self.handle.args.device.type == "cuda":
            self.limit = hardware.gpu_memory()
        self._estimator: Estimator | None = None

    def resolve(self, resumed: Record | None) -> FreezeOptions:
        """The request with a number in place of "auto". All ranks call it, and get rank 0's answer."""
        if self.request.n != AUTO:
            return self.request
        earlier = self.context.memory.selection
        n = resumed.frozen_layers if resumed else None
        n = earlier.n if n is None and earlier else n
        if ranks.gather(n)[0] is None:
            self.limit = min((limit for limit in ranks.gather(self.limit) if limit), default=None)
            n = ranks.patiently(lambda: self._fewest_that_fit() if ranks.rank() == 0 else None)
        return replace(self.request, n=ranks.gather(n)[0] or 0)

    def _fewest_that_fit(self) -> int:
        if self.limit is None:
            raise FreezeError("'auto' found no GPU to measure. Give gpu_memory= (--freeze_gpu_memory), or a number.")
        estimator, settings = self._made(thorough=True), describe_run(self.handle)[0]
        n = estimator.smallest_fit(settings, self.limit * (1 - AUTO_MARGIN))
        if n is None:
            least = estimator.estimate(settings, max(estimator.choices(), default=0)).total
            raise FreezeError(
                f"'auto' found no number of frozen layers that fits {size(self.limit)} with {AUTO_MARGIN:.0%} to "
                f"spare: all but one frozen needs {size(least)}. `hf-freeze plan` lists the other ways to fit."
            )
        needed = estimator.estimate(settings, n).total
        say(
            f"auto: {n} frozen layers need {size(needed)} of {size(self.limit)}, at {estimator.seq_len} tokens a sample"
        )
        return n

    def _made(self, thorough: bool = False) -> Estimator:
        if self._estimator is None:
            seq_len = self.options.seq_len if self.options else None
            seq_len = seq_len or max(sequence_lengths(self.handle.dataset, None if thorough else 500), default=0)
            if not seq_len:
                raise FreezeError(
                    "The longest sequence cannot be read from the data set, which is streamed or not tokenized yet. "
                    "Give it as seq_len= (--freeze_seq_len)."
                )
            weights = parameters_by_name(self.handle.model)
            thawed = {id(weights[name]) for name in self.context.memory.frozen_by_us}
            self._estimator = estimator_for(self.handle.model, self.request, seq_len, thawed)
        return self._estimator

    def _n(self) -> int:
        return self.context.memory.selection.n if self.context.memory.selection else 0

    def judge(self, settings: RunSettings) -> tuple[OffloadVerdict | None, list[Finding]]:
        if self.limit is None or self.handle.spans_devices or self.context.memory.engine_built:
            return None, []
        try:
            estimator, n = self._made(), self._n()
            # What the ranks of other machines offload is not in this one's memory.
            host = hardware.host_memory() * ranks.world_size() // min(ranks.world_size(), ranks.on_this_machine())
            findings = list(advice.fit_findings(estimator, settings, estimator.estimate(settings, n), self.limit, host))
            return advice.offload_verdict(estimator, settings, n, self.limit), findings
        except Exception as error:
            return None, [Finding("does-not-fit", "note", f"Memory was not predicted. {cause(error)}")]

    def explain(self, error: BaseException) -> None:
        """Add to the message, and leave the type: callers catch it by that."""
        try:
            estimator, settings = self._made(), describe_run(self.handle)[0]
            below = estimator.estimate(settings, self._n()).total * _STEP_BELOW_FAILURE
            hint = advice.how_to_fit(estimator.smallest_fit(settings, min(below, self.limit or below)))
        except Exception:
            hint = "`hf-freeze plan` says how many layers to freeze."
        error.args = (f"{error}\nhf_freeze: out of memory with {self._n()} layers frozen. {hint}",)
