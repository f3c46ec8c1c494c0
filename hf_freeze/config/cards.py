"""How much memory a GPU really has."""

# Usable GiB. A card that is not listed has 99% of what its name says: an "80GB" A800 reports 79.35 GiB.
_USABLE_SHARE = 0.99
_BY_NAME = {"T4": 14.6, "L4": 22.0, "A10G": 22.0, "L40S": 44.4}
_BY_NAME |= {
    name: gib * _USABLE_SHARE
    for name, gib in {"4090": 24, "A100-40GB": 40, "A100-80GB": 80, "H100": 80, "H200": 141}.items()
}
_SMALLER_THAN_SOLD = {
    16: ("a T4", _BY_NAME["T4"]),
    24: ("an L4 or A10G", _BY_NAME["L4"]),
    48: ("an L40S", _BY_NAME["L40S"]),
}
CARD_NAMES = tuple(_BY_NAME)


def named_card(name: str) -> int | None:
    gib = _BY_NAME.get(name.upper().removeprefix("RTX").strip(" -_"))
    return None if gib is None else int(gib * 2**30)


def card_sold_as(gb: float) -> int:
    """The smallest of those that are."""
    return int((_SMALLER_THAN_SOLD[int(gb)][1] if gb in _SMALLER_THAN_SOLD else gb * _USABLE_SHARE) * 2**30)


def smaller_card_note(n_bytes: int) -> str | None:
    for gb, (name, _) in _SMALLER_THAN_SOLD.items():
        if card_sold_as(gb) == n_bytes:
            return f"the card is {name}; for a larger one sold as {gb}GB, give --gpu_memory {gb * _USABLE_SHARE:.1f}GiB"
    return None
