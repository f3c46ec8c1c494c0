"""Which of the candidates that fit are shown, and in what order."""

from collections.abc import Iterable

from .candidates import Candidate, Quality

_BEST_FEW = 3
SEVERAL_TIMES = 3  # faster


def in_order(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Sort by quality, and then by speed."""
    return sorted(candidates, key=lambda candidate: (candidate.quality, -candidate.speed.tokens_per_second))


def worth_showing(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return the best few, QLoRA, and for each of those the best that is several times faster, if there is one."""
    ranked = in_order(candidates)
    unbeaten = [candidate for index, candidate in enumerate(ranked) if not is_beaten(candidate, by=ranked[:index])]
    qlora = [candidate for candidate in ranked if candidate.draft.four_bit]
    shown = list(dict.fromkeys(unbeaten[:_BEST_FEW] + qlora[:1]))
    for candidate in shown:  # which also reaches those that are appended
        least_speed = SEVERAL_TIMES * candidate.speed.tokens_per_second
        faster = [rival for rival in ranked if rival.speed.tokens_per_second >= least_speed]
        if faster and faster[0] not in shown:
            shown.append(faster[0])
    return shown


def is_beaten(candidate: Candidate, by: Iterable[Candidate]) -> bool:
    """Whether one of the others makes the candidate pointless. This needs no trace."""
    return any(_beats(rival, candidate) for rival in by)


def _beats(rival: Candidate, candidate: Candidate) -> bool:
    """Whether `rival` has the candidate's method, at least its quality and as many layers, and is not far slower.

    A streamed rival beats one that does not stream only if that has the lowest quality.
    """
    if (rival.draft.lora, rival.draft.four_bit) != (candidate.draft.lora, candidate.draft.four_bit):
        return False
    if rival.draft.streams and not candidate.draft.streams and candidate.quality < Quality.FEW_LAYERS:
        return False
    if rival.quality > candidate.quality or len(rival.layers) < len(candidate.layers):
        return False
    # With a margin, since the formula is rough.
    return candidate.rough_speed.tokens_per_second < (SEVERAL_TIMES - 1) * rival.rough_speed.tokens_per_second
