"""How much of a device's memory a run should plan to use."""

from ...config.settings import RunSettings

# A fit that leaves less of a GPU free is narrow: runs that were predicted at 95% have run out.
NARROW_MARGIN = 0.1
_LEAST_STREAMING_MARGIN = 0.05  # on any device, a CPU included


def comfortable_limit(settings: RunSettings, limit: float) -> float:
    """Return the most bytes that a run can need without being a narrow fit."""
    if settings.argument("use_cpu"):
        return limit
    return limit * (1 - NARROW_MARGIN)


def streaming_limit(settings: RunSettings, limit: float) -> float:
    """Return the most bytes that a streamed run fills with layers that it keeps on the device."""
    return min(comfortable_limit(settings, limit), limit * (1 - _LEAST_STREAMING_MARGIN))
