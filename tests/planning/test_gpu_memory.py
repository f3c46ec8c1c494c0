"""Memory on a real GPU. These skip without one."""

import gc

import pytest
import torch

from helpers import tiny
from hf_freeze import FreezeTopN
from planner_accuracy import SET_UPS, compare

pytestmark = pytest.mark.gpu
SIZES = dict(hidden_size=1024, intermediate_size=2816, num_hidden_layers=8, num_attention_heads=16)


def peak(n, mode):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run = tiny.train(
        tiny.model(**SIZES), FreezeTopN(n), data=tiny.samples(length=256), use_cpu=False, **tiny.checkpointing(mode)
    )
    frozen = sum(weight.nbytes for weight in run.model.parameters() if not weight.requires_grad)
    return torch.cuda.max_memory_allocated() - before, frozen


@pytest.mark.parametrize("mode", ["off", "default"])
def test_freezing_saves_at_least_the_gradients_and_adam_state(mode):
    full, _ = peak(0, mode)
    partly, frozen = peak(6, mode)
    assert full - partly >= 0.95 * 3 * frozen


@pytest.mark.parametrize("setup", SET_UPS[:10], ids=str)
def test_the_planner_predicts_max_memory_allocated(setup):
    compare(setup)  # cuBLAS takes its workspace on first use
    measured, plan = compare(setup)
    assert plan.peak_tensor_bytes == pytest.approx(measured, rel=0.1)
