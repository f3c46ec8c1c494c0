"""What the parts of a run share."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import nn

from ..checkpoints.blueprint import Blueprint
from ..checkpoints.values import Start
from ..config.options import FreezeOptions, LintOptions, VerifyOptions
from ..engines import ranks
from ..findings import Finding, FreezeError, announce
from ..freezing.selection import Selection
from ..models.tree import parameters_by_name, unwrapped
from .internals import Handle


@dataclass
class Memory:
    """What outlasts a train() call: for the final save, and for a second call."""

    model: nn.Module | None = None
    selection: Selection | None = None
    frozen_by_us: set[str] = field(default_factory=set)
    blueprint: Blueprint | None = None
    start: Start | None = None
    engine_built: bool = False
    narrowed: bool = False
    in_checkpoint: bool = False


@dataclass
class Context:
    handle: Handle
    memory: Memory
    freezing: FreezeOptions | None
    verifying: VerifyOptions | None
    linting: LintOptions | None

    def follow_model(self) -> None:
        """Forget what was known of another model: model_init, or the user, may have put in a new one."""
        model = unwrapped(self.handle.model)
        if self.memory.model is not model:
            vars(self.memory).update(vars(Memory(model)))

    def blueprint(self, refresh: bool = False) -> Blueprint:
        """Once an engine has sharded the model, the one taken before stands."""
        sharded = self.memory.engine_built and self.handle.engine.shards_weights
        if self.memory.blueprint is None or (refresh and not sharded):
            self.memory.blueprint = Blueprint(self.handle.model)
        return self.memory.blueprint

    def frozen_names(self, aliases: bool = False) -> list[str]:
        weights = parameters_by_name(self.handle.model, aliases=aliases)
        return [name for name, weight in weights.items() if not weight.requires_grad]


def report(findings: Iterable[Finding]) -> None:
    """Show findings once, and stop every rank if any rank has an error. All ranks call it."""
    distinct = list(dict.fromkeys(finding for of_rank in ranks.gather(list(findings)) for finding in of_rank))
    show(finding for finding in distinct if finding.severity != "error")
    stop_for(finding for finding in distinct if finding.severity == "error")


def show(findings: Iterable[Finding]) -> None:
    if ranks.is_main():
        announce(findings)


def stop_for(findings: Iterable[Finding], heading: str = "") -> None:
    lines = [str(finding) for finding in findings]
    if lines:
        raise FreezeError("\n".join([heading, *lines]).strip())
