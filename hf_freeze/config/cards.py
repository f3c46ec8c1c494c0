"""The GPUs that we know by name: their usable memory, and their makers' published rates."""

import re
from typing import NamedTuple

_GIB = 2**30
# Most GPUs have 99% of the size that they are sold as: an "80GB" A800 reports 79.35 GiB.
_USABLE_SHARE = 0.99
_OWNED_SHARE = 0.97  # the driver's own part weighs more on a small card
_SAME_SIZE = 0.04  # two sizes that differ by less are sold as one


class Card(NamedTuple):
    """One GPU. Its rates are peaks, without sparsity, and its links' are for one direction."""

    name: str
    usable_gib: float
    half_tflops: float  # 16-bit matrix products that are summed in fp32
    fp32_tflops: float
    memory_gb_per_second: float
    host_gb_per_second: float  # PCIe
    peer_gb_per_second: float  # NVLink, or else PCIe

    @property
    def usable_bytes(self) -> int:
        return int(self.usable_gib * _GIB)


# Of two with the same memory the slower comes first, and is the one that a size alone stands for.
_RENTED = (
    Card("T4", 14.6, 65, 8.1, 320, 16, 16),
    Card("L4", 22.0, 121, 30.3, 300, 32, 32),
    Card("A10G", 22.0, 70, 35, 600, 32, 32),
    Card("L40S", 44.4, 362, 91.6, 864, 32, 32),
    Card("4090", 24 * _USABLE_SHARE, 165, 82.6, 1008, 32, 32),
    Card("A100-40GB", 40 * _USABLE_SHARE, 312, 19.5, 1555, 32, 300),
    Card("A100-80GB", 80 * _USABLE_SHARE, 312, 19.5, 2039, 32, 300),
    Card("H100", 80 * _USABLE_SHARE, 989, 67, 3350, 64, 450),
    Card("H200", 141 * _USABLE_SHARE, 989, 67, 4800, 64, 450),
    Card("B200", 180 * _USABLE_SHARE, 2250, 75, 7700, 64, 900),
)
_OWNED = (
    Card("4060", 8 * _OWNED_SHARE, 30.2, 15.1, 272, 16, 16),
    Card("3060-Ti", 8 * _OWNED_SHARE, 32.4, 16.2, 448, 32, 32),
    Card("5060", 8 * _OWNED_SHARE, 38.4, 19.2, 448, 32, 32),
    Card("3070", 8 * _OWNED_SHARE, 40.6, 20.3, 448, 32, 32),
    Card("4060-Ti-8GB", 8 * _OWNED_SHARE, 44.1, 22.1, 288, 16, 16),
    Card("3080", 10 * _OWNED_SHARE, 59.5, 29.8, 760, 32, 32),
    Card("3060", 12 * _OWNED_SHARE, 25.5, 12.7, 360, 32, 32),
    Card("4070", 12 * _OWNED_SHARE, 58.3, 29.1, 504, 32, 32),
    Card("5070", 12 * _OWNED_SHARE, 61.7, 30.9, 672, 64, 64),
    Card("3080-Ti", 12 * _OWNED_SHARE, 68.2, 34.1, 912, 32, 32),
    Card("4070-Ti", 12 * _OWNED_SHARE, 80.2, 40.1, 504, 32, 32),
    Card("4060-Ti-16GB", 16 * _OWNED_SHARE, 44.1, 22.1, 288, 16, 16),
    Card("5060-Ti-16GB", 16 * _OWNED_SHARE, 47.4, 23.7, 448, 32, 32),
    Card("5070-Ti", 16 * _OWNED_SHARE, 87.9, 43.9, 896, 64, 64),
    Card("4080", 16 * _OWNED_SHARE, 97.5, 48.7, 717, 32, 32),
    Card("5080", 16 * _OWNED_SHARE, 112.6, 56.3, 960, 64, 64),
    Card("3090", 24 * _USABLE_SHARE, 71, 35.6, 936, 32, 32),
    Card("3090-Ti", 24 * _USABLE_SHARE, 80, 40, 1008, 32, 32),
    Card("5090", 32 * _OWNED_SHARE, 209.5, 104.8, 1792, 64, 64),
    Card("A6000", 48 * _USABLE_SHARE, 154.8, 38.7, 768, 32, 32),
    Card("6000-Ada", 48 * _USABLE_SHARE, 364, 91.1, 960, 32, 32),
)
CARDS = {card.name: card for card in (*_OWNED, *_RENTED)}


class _SmallCard(NamedTuple):
    """A GPU that has much less memory than it is sold as having."""

    description: str
    card: Card


_SMALLER_THAN_SOLD: dict[float, _SmallCard] = {
    16: _SmallCard("a T4", CARDS["T4"]),
    24: _SmallCard("an L4 or A10G", CARDS["L4"]),
    48: _SmallCard("an L40S", CARDS["L40S"]),
}


def named_card(name: object) -> Card | None:
    """Return the GPU that a name such as "T4" or "RTX 3090 Ti" stands for, or None."""
    return next((card for card in CARDS.values() if _bare(card.name) == _bare(str(name))), None)


def _bare(name: str) -> str:
    return re.sub(r"NVIDIA|GEFORCE|RTX|[\s_-]", "", name.upper())


def card_like(n_bytes: int, device_name: str = "") -> Card:
    """Return the known GPU that is nearest in memory.

    It is one that the device's name mentions, or with no name one that has this size, or else one that is rented.
    """
    words = set(re.split(r"[\s-]+", device_name.upper()))
    mentioned = [card for card in CARDS.values() if words >= _model_words(card)]
    mentioned.sort(key=lambda card: -len(_model_words(card)))  # a "3090 Ti" also mentions the 3090
    of_this_size = [card for card in CARDS.values() if abs(card.usable_bytes - n_bytes) < _SAME_SIZE * n_bytes]
    return min(
        mentioned or (not device_name and of_this_size) or _RENTED, key=lambda card: abs(card.usable_bytes - n_bytes)
    )


def _model_words(card: Card) -> set[str]:
    return {word for word in card.name.upper().split("-") if not word.endswith("GB")}


def card_sold_as(gb: float) -> int:
    """Return the usable bytes of the smallest GPU that is sold as having `gb` GB."""
    if gb in _SMALLER_THAN_SOLD:
        return _SMALLER_THAN_SOLD[gb].card.usable_bytes
    return int(gb * _USABLE_SHARE * _GIB)


def smaller_card_note(n_bytes: int) -> str | None:
    """Return a note that names the GPU which has `n_bytes` usable, if it has much less than its advertised size.

    "24GB" is read as the smallest GPU sold as such, an L4. The note gives the flag for one that has the full 24 GB.
    For any other size, return None.
    """
    for gb, small in _SMALLER_THAN_SOLD.items():
        if card_sold_as(gb) == n_bytes:
            flag = f"--gpu_memory {gb * _USABLE_SHARE:.1f}GiB"
            return f"the card is {small.description}; for a larger one sold as {gb}GB, give {flag}"
    return None
