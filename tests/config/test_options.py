"""Options and flags are read, or refused with the reason."""

import inspect
import random

import pytest

from helpers import tiny
from hf_freeze import FreezeArguments, FreezeError, FreezeTopN, plan_memory
from hf_freeze.config.flags import take_flags
from hf_freeze.config.options import FreezeOptions
from hf_freeze.config.parsing import layer_count, parse_amount, parse_size
from hf_freeze.text import spans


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


def test_flags_are_found_wherever_they_stand_among_a_scripts_own():
    chance = random.Random(0)
    theirs = ["--lr", "-f", "-5", "--", "--freeze", "--freeze_vision", "--a=b c", "--no_freeze_keep", "-h", "--x_y-z"]
    ours = [["--freeze_top-layers", "-8"], ["--freeze-keep", "a"], ["--freeze_keep=b"], ["--freeze_lint", "off"]]
    for _ in range(200):
        groups = [[word] for word in chance.choices(theirs, k=5) if word != "-5"] + [["--seed", "-5"]] + ours
        chance.shuffle(groups)
        flags, rest = take_flags([word for group in groups for word in group])
        assert rest == [word for group in groups if group not in ours for word in group]
        assert (flags.freeze_top_layers, sorted(flags.freeze_keep), flags.freeze_lint) == ("-8", ["a", "b"], False)


def test_every_argument_is_a_flag_a_keyword_of_the_planner_and_in_the_manual():
    manual = (tiny.ROOT / "docs/api.md").read_text()
    arguments = list(inspect.signature(FreezeTopN).parameters.values())[1:]
    for argument in arguments:
        assert hasattr(FreezeArguments(), f"freeze_{argument.name}") and f"`--freeze_{argument.name}`" in manual
    defaults = {argument.name: argument.default for argument in arguments}
    assert plan_memory(tiny.saved_model(), **defaults | {"seq_len": 8, "gpu_memory": "80GB"}).fits


def test_a_switchs_word_is_not_taken_for_a_folders_name():
    assert [FreezeOptions(1, cache_dir=off).cache_dir for off in (False, "False", "no", "off")] == [None] * 4
    assert str(FreezeOptions(1, cache_dir="./false").cache_dir) == "false"
    for on in (True, "true", "Yes"):
        with pytest.raises(FreezeError, match="cache_dir takes the path of a folder"):
            FreezeOptions(1, cache_dir=on)
