"""Options and flags are read, or refused with the reason."""

import random

from hf_freeze import FreezeError
from hf_freeze.options import layer_count, parse_amount, parse_size
from hf_freeze.text import spans
from hf_freeze.trainer.flags import take_flags


def test_our_flags_are_taken_and_the_rest_left_in_order():
    words = (
        "a.py --lr 1 --freeze-top-layers=-8 --freeze_also x y --no_freeze_lint -v --freeze_slim_checkpoints --b".split()
    )
    flags, rest = take_flags(words)
    assert (flags.freeze_top_layers, flags.freeze_also) == ("-8", ["x", "y"])
    assert (flags.freeze_lint, flags.freeze_slim_checkpoints, rest) == (False, True, "a.py --lr 1 -v --b".split())


def test_amounts_and_sizes_parse_or_are_refused():
    chance = random.Random(0)
    for _ in range(2000):
        depth = chance.randint(1, 200)
        n = chance.randint(0, depth)
        assert layer_count(parse_amount(str(n / depth)), depth, "") == n
        text = "".join(chance.choices("0123456789.-e GiB_n", k=chance.randint(0, 6)))
        for parse in (parse_amount, lambda text: parse_size(text, "size")):
            try:
                assert isinstance(parse(text), (int, float))
            except FreezeError as error:
                assert repr(text) in str(error)
    assert 79 < parse_size("80GB", "size", card=True) / 2**30 < 79.4
    assert parse_size("79.5 GiB", "size", card=True) == 79.5 * 2**30
    assert spans([5, 0, 1, 2]) == "0-2, 5"
