"""How much usable memory a GPU has, from its name or from the size that it is sold as."""

from typing import NamedTuple

_GIB = 2**30
# Most GPUs have 99% of the size that they are sold as: an "80GB" A800 reports 79.35 GiB.
_USABLE_SHARE = 0.99
_USABLE_GIB_BY_NAME = {
    "T4": 14.6,
    "L4": 22.0,
    "A10G": 22.0,
    "L40S": 44.4,
    "4090": 24 * _USABLE_SHARE,
    "A100-40GB": 40 * _USABLE_SHARE,
    "A100-80GB": 80 * _USABLE_SHARE,
    "H100": 80 * _USABLE_SHARE,
    "H200": 141 * _USABLE_SHARE,
}
CARD_NAMES = tuple(_USABLE_GIB_BY_NAME)


class _Card(NamedTuple):
    """A GPU as a message names it, and its usable memory."""

    description: str
    usable_gib: float


# The GPUs that have much less than they are sold as, by the advertised GB.
_SMALLER_THAN_SOLD: dict[float, _Card] = {
    16: _Card("a T4", _USABLE_GIB_BY_NAME["T4"]),
    24: _Card("an L4 or A10G", _USABLE_GIB_BY_NAME["L4"]),
    48: _Card("an L40S", _USABLE_GIB_BY_NAME["L40S"]),
}


def named_card(name: str) -> int | None:
    """Return the usable bytes of a GPU such as "T4" or "RTX 4090", or None for an unknown name."""
    short_name = name.upper().removeprefix("RTX").strip(" -_")
    if short_name not in _USABLE_GIB_BY_NAME:
        return None
    return int(_USABLE_GIB_BY_NAME[short_name] * _GIB)


def card_sold_as(gb: float) -> int:
    """Return the usable bytes of the smallest GPU that is sold as having `gb` GB."""
    if gb in _SMALLER_THAN_SOLD:
        return int(_SMALLER_THAN_SOLD[gb].usable_gib * _GIB)
    return int(gb * _USABLE_SHARE * _GIB)


def smaller_card_note(n_bytes: int) -> str | None:
    """Return a note that names the GPU which has `n_bytes` usable, if it has much less than its advertised size.

    "24GB" is read as the smallest GPU sold as such, an L4. The note gives the flag for one that has the full 24 GB.
    For any other size, return None.
    """
    for gb, card in _SMALLER_THAN_SOLD.items():
        if card_sold_as(gb) == n_bytes:
            flag = f"--gpu_memory {gb * _USABLE_SHARE:.1f}GiB"
            return f"the card is {card.description}; for a larger one sold as {gb}GB, give {flag}"
    return None
