"""The GPUs that we know by name: their usable memory, and their makers' published rates."""

import re
from typing import NamedTuple

_GIB = 2**30
# Most GPUs have 99% of the size that they are sold as: an "80GB" A800 reports 79.35 GiB.
_USABLE_SHARE = 0.99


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
_CARDS = (
    Card("T4", 14.6, 65, 8.1, 320, 16, 16),
    Card("L4", 22.0, 121, 30.3, 300, 32, 32),
    Card("A10G", 22.0, 70, 35, 600, 32, 32),
    Card("L40S", 44.4, 362, 91.6, 864, 32, 32),
    Card("4090", 24 * _USABLE_SHARE, 165, 82.6, 1008, 32, 32),
    Card("A100-40GB", 40 * _USABLE_SHARE, 312, 19.5, 1555, 32, 300),
    Card("A100-80GB", 80 * _USABLE_SHARE, 312, 19.5, 2039, 32, 300),
    Card("H100", 80 * _USABLE_SHARE, 989, 67, 3350, 64, 450),
    Card("H200", 141 * _USABLE_SHARE, 989, 67, 4800, 64, 450),
)
CARDS = {card.name: card for card in _CARDS}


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
    """Return the GPU that a name such as "T4" or "RTX 4090" stands for, or None."""
    return CARDS.get(str(name).upper().removeprefix("RTX").strip(" -_"))


def card_like(n_bytes: int, device_name: str = "") -> Card:
    """Return the known GPU that is nearest in memory, among those that the device's name mentions if there are any."""
    words = re.split(r"[\s-]+", device_name.upper())
    mentioned = [card for card in _CARDS if card.name.partition("-")[0] in words]
    return min(mentioned or _CARDS, key=lambda card: abs(card.usable_bytes - n_bytes))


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
