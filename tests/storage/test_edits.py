"""An edit of a frozen weight that is held in 16 bits is kept exactly, or refused. It is never rounded."""

import copy
import io

import pytest
import torch

from helpers import tiny
from helpers.models import from_bf16, narrow_share
from hf_freeze import FreezeError, FreezeTopN

SMALL = 1e-5  # bf16 rounds this away


def adding_to_data(weight):
    weight.data += SMALL


def setting_a_row(weight):
    weight.data[3] = torch.full((32,), 0.1 + SMALL, device=weight.device)


def through_a_view(weight):
    weight[3] += SMALL


def computed_from_itself(weight):
    weight.data = weight.data * (1 + 100 * SMALL)


KEPT = {
    "add_": lambda weight: weight.add_(SMALL),
    "data +=": adding_to_data,
    "data.mul_": lambda weight: weight.data.mul_(1 + SMALL).mul_(1 + SMALL),
    "copy_": lambda weight: weight.copy_(weight.float() + SMALL),
    "data.copy_": lambda weight: weight.data.copy_(weight.float() + SMALL),
    "new data": lambda weight: setattr(weight, "data", weight.float() + SMALL),
    "scaled data": computed_from_itself,
    "a sum": lambda weight: weight.copy_(SMALL + weight),
    "scaled a little": lambda weight: weight.data.copy_(weight.detach() * 0.999),
    "one of its rows": lambda weight: weight.data.__setitem__(5, weight.data[3]),
    "a row": setting_a_row,
    "init": lambda weight: torch.nn.init.constant_(weight, 0.1 + SMALL),
    "pruning": lambda weight: weight.mul_(weight > 0),
}
REFUSED = {
    "a view": through_a_view,
    "a view of the data": lambda weight: weight.data.view(-1).mul_(1 + SMALL),
    "foreach": lambda weight: torch._foreach_add_([weight], SMALL),
    "out": lambda weight: torch.add(weight, SMALL, out=weight),
    "new data in 16 bits": lambda weight: setattr(weight, "data", torch.add(weight, SMALL)),
    "a copy in 16 bits": lambda weight: weight.copy_(torch.add(weight, SMALL)),
}


def edited_run(edit, when, **options):
    subject = from_bf16()

    @torch.no_grad()
    def apply(**_):
        edit(subject.model.layers[0].mlp.up_proj.weight)

    callbacks = [] if when == "before train()" else [tiny.on("step_end", apply, when)]
    run = tiny.trainer(subject, FreezeTopN(2, **options), *callbacks, bf16=True)
    if not callbacks:
        apply()
    run.train()
    return run


@pytest.mark.parametrize("edit", KEPT.values(), ids=KEPT)
@pytest.mark.parametrize("when", ["before train()", 1])
def test_an_edit_is_kept(edit, when):
    tiny.assert_same_run(edited_run(edit, when), edited_run(edit, when, store_16bit=False))


@pytest.mark.parametrize("edit", REFUSED.values(), ids=REFUSED)
@pytest.mark.parametrize("when", ["before train()", 1, 3])
def test_one_that_cannot_be_kept_is_refused_with_a_fix_that_works(edit, when):
    with pytest.raises(FreezeError, match="store_16bit=False"):
        edited_run(edit, when)
    assert edited_run(edit, when, store_16bit=False).state.global_step == 3


@pytest.mark.parametrize(
    "update",
    [lambda average, data: average.mul_(0.9).add_(data, alpha=0.1), lambda average, data: average.lerp_(data, 0.1)],
)
def test_an_average_of_all_weights_that_is_copied_back_at_the_end_is_a_stock_runs(update):
    def run(**options):
        averages = {}

        def step(model, **_):
            for weight in model.parameters():
                update(averages.setdefault(weight, weight.detach().clone()), weight.data)

        def copy_back(**_):
            for weight, average in averages.items():
                weight.data.copy_(average)

        callbacks = tiny.on("step_end", step), tiny.on("train_end", copy_back)
        return tiny.train(from_bf16(), FreezeTopN(2, **options), *callbacks, bf16=True)

    tiny.assert_same_run(run(), run(store_16bit=False))


def test_reading_copying_and_writing_back_the_same_values_cost_no_memory():
    shares = []

    def use(model, **_):
        for weight in model.parameters():
            weight.data.copy_(weight.data.float())
            torch.save(weight.data, stored := io.BytesIO())
            assert type(torch.load(io.BytesIO(stored.getvalue()), weights_only=True)) is torch.Tensor
        model.load_state_dict(copy.deepcopy(model.state_dict()))
        shares.append(narrow_share(model))

    run = tiny.train(from_bf16(), FreezeTopN(2), tiny.on("step_end", use), bf16=True)
    assert min(shares) > 0.9 and {type(weight) for weight in run.model.parameters()} == {torch.nn.Parameter}
