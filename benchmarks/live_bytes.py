"""The peak of live tensor bytes in a real run, read from the allocator and so independent of the planner."""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch.profiler import ProfilerActivity, profile


@contextmanager
def allocations():
    """Afterwards `.peak` is the most that the block held beyond what was there before it."""
    result = SimpleNamespace(peak=0)
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        yield result
        result.peak = torch.cuda.max_memory_allocated() - before
        return
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        yield result
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    level = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        level += event.nbytes()
        result.peak = max(result.peak, level)
