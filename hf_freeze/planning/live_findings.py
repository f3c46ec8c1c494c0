"""What the planner says of a run that is starting on this machine: whether it fits, and its speed."""

from dataclasses import replace
from functools import partial

from ..config.settings import RunSettings
from ..engines import ranks
from ..findings import Finding
from . import fit_advice, hardware
from .fitting import Fit, Trial
from .memory.memory_estimate import Estimator
from .memory.streamed_bytes import plan_streaming
from .times.step_time import Speed, predict_speed


def this_machine(limit: int) -> hardware.Machine:
    """Describe the machines of this run, whose GPUs have `limit` bytes."""
    # What the ranks of other machines offload is not in this one's memory.
    local_ranks = min(ranks.world_size(), ranks.local_world_size())
    host = hardware.host_memory() * ranks.world_size() // local_ranks
    return hardware.Machine(limit, hardware.card_here(limit), host)


def speed_of_live_run(estimator: Estimator, settings: RunSettings, n: int, machine: hardware.Machine) -> Speed:
    estimate = estimator.estimate(settings, n)
    streaming = None
    if estimate.streamed_bytes:
        streaming = plan_streaming(estimator, settings, estimate, machine.host, can_stay_in_files=True)
    return predict_speed(machine, estimator, settings, estimate, streaming)


def findings_for_live_run(
    estimator: Estimator, settings: RunSettings, n: int, machine: hardware.Machine
) -> list[Finding]:
    """Return the findings on whether a run that is starting fits."""
    run = Trial(estimator, settings, n, machine)
    fix = partial(fit_advice.how_to_fit, estimator, settings, machine.gpu)
    findings = []
    for finding in fit_advice.fit_findings(run, fix):
        if finding.code not in ("narrow-fit", "not-modelled"):
            findings.append(finding)
        elif run.on_gpu is not Fit.WELL:
            # The run itself is about to settle such a doubt, so it is only a note, and none if there is room.
            findings.append(replace(finding, severity="note"))
    return findings
