"""A run that has gone non-finite stops, and one that only looks so goes on."""

import pytest
import torch

from helpers import tiny
from hf_freeze import FreezeError, FreezeTopN, LintConfig, VerifyCheckpoints


def test_reported_run_4_is_stopped_before_a_step_and_if_overruled_within_a_few():
    with pytest.raises(FreezeError, match="(?s)fp16-weights.*model.half"):
        tiny.train(tiny.model().half(), FreezeTopN(2), optim="adamw_torch")
    run = tiny.trainer(
        tiny.model().half(), FreezeTopN(2), LintConfig(ignore="fp16-weights"), optim="adamw_torch", max_steps=50
    )
    with pytest.raises(FreezeError, match="loss has been NaN or inf"):
        run.train()
    assert run.state.global_step <= 6 and tiny.losses(run)[-1] == 0


def test_masked_batches_and_scaler_skips_are_not_divergence():
    masked = [{**sample, "labels": torch.full_like(sample["labels"], -100)} for sample in tiny.samples()]
    assert tiny.train(tiny.model(), FreezeTopN(2), data=masked, max_steps=6).state.global_step == 6

    def scaled(steps, scale):
        run = tiny.trainer(tiny.model(), VerifyCheckpoints(), max_steps=steps)
        run.accelerator.scaler = torch.amp.GradScaler(tiny.DEVICE, init_scale=2.0**16)
        run.accelerator.native_amp, run.accelerator.unscale_gradients = False, lambda *_: None
        run.model.lm_head.weight.register_hook(lambda gradient: gradient * scale(run.state.global_step))
        run.train()
        return run.accelerator.scaler.get_scale()

    assert scaled(12, lambda step: torch.inf if step < 8 else 1) == 2.0**8
    with pytest.raises(FreezeError, match="gradients have been NaN or inf"):
        scaled(100, lambda step: torch.inf)
