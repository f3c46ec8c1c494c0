"""Reading the data loader ahead changes nothing: not the samples, the random numbers, the metrics or a resume."""

import pytest
import torch

from helpers import tiny
from helpers.batches import padding, ragged
from helpers.streaming import assert_identical, loader, passes, streamed, train
from hf_freeze import FreezeTopN
from hf_freeze.prefix.run_ahead import RunAhead


@pytest.fixture(autouse=True)
def whole_epochs(monkeypatch):
    monkeypatch.setattr(RunAhead, "window_tokens", lambda _: 10**6)


def noisy(generator=None):
    def collate(batch):
        noise = torch.randint(3, 9, (1,), generator=generator)
        return padding()([{"input_ids": torch.cat([noise, sample["input_ids"]])} for sample in batch])

    return collate


def with_late_dropout(subject):
    subject.model.layers[5].self_attn.attention_dropout = 0.3
    return subject


@pytest.mark.parametrize("generator", [lambda: None, lambda: torch.Generator().manual_seed(1)], ids=["global", "own"])
def test_a_random_collator_is_not_run_early_but_a_steps_own_batches_share_a_visit(generator, capsys):
    load, settings = (
        loader(),
        dict(gradient_accumulation_steps=3, max_steps=4, eval_data=ragged(2), eval_strategy="steps", eval_steps=1),
    )
    run, reference = (
        train(with_late_dropout(load()), ours, collator=noisy(generator()), **settings)
        for ours in (streamed(), FreezeTopN(4))
    )
    assert_identical(run, reference)
    assert passes(run.model) == 1 + 4 + 4 and "takes random numbers" in capsys.readouterr().err


def test_dropout_above_the_prefix_draws_the_same_numbers_and_a_resume_is_exact():
    load, saving = loader(), dict(save_strategy="steps", save_steps=4)
    reference = train(with_late_dropout(load()), FreezeTopN(4))
    assert_identical(train(with_late_dropout(load()), streamed(), **saving), reference)
    for step in (4, 8):
        resumed = train(with_late_dropout(load()), streamed(), resume=f"out/checkpoint-{step}", folder="again")
        tiny.assert_same_weights(resumed.model, reference.model)
        assert passes(resumed.model) <= 3


def test_metrics_are_trimmed_at_the_last_batch_and_no_earlier():
    class Watching(tiny.Trainer):
        def compute_loss(self, *args, **kwargs):
            self.ends = [*getattr(self, "ends", ()), self.accelerator.gradient_state.end_of_dataloader]
            return super().compute_loss(*args, **kwargs)

    load, settings = (
        loader(use_cache=False),
        dict(kind=Watching, eval_data=ragged(7), per_device_eval_batch_size=2, eval_strategy="epoch"),
    )
    run, reference = train(load(), streamed(), **settings), train(load(), FreezeTopN(4), **settings)
    assert run.ends == reference.ends and passes(run.model) == 6


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, fails_at=None):
        self.fails_at, self.read = fails_at, []

    def __iter__(self):
        for index, sample in enumerate(ragged(99)):
            if index == self.fails_at:
                raise OSError("the stream broke")
            self.read.append(index)
            yield sample


def test_a_stream_is_read_no_further_than_the_run_goes():
    load, ours, theirs = loader(), Stream(), Stream()
    run = train(load(), streamed(), data=ours)
    assert_identical(run, train(load(), FreezeTopN(4), data=theirs))
    assert ours.read == theirs.read and passes(run.model) == 2


def test_an_error_in_the_data_comes_at_its_own_step():
    def steps_done(callback):
        run = tiny.trainer(loader()(), callback, data=Stream(fails_at=13), collator=padding(), max_steps=20)
        with pytest.raises(OSError, match="the stream broke"):
            run.train()
        return run.state.global_step

    assert steps_done(streamed()) == steps_done(FreezeTopN(4)) > 3


class Curriculum:
    length = 5

    def __call__(self, batch):
        return padding()([{"input_ids": sample["input_ids"][: self.length]} for sample in batch])


def test_a_collator_that_a_callback_changes_ends_the_reading_ahead_with_a_warning():
    collator = Curriculum()
    with tiny.warned() as warnings:
        train(
            loader()(),
            streamed(),
            tiny.on("step_end", lambda **_: setattr(collator, "length", 7), 3),
            collator=collator,
        )
    assert len(warnings) == 1 and "3 batches were made ahead of their turn" in warnings[0]


def test_the_cache_alone_never_runs_a_collator_of_ones_own_early():
    def trained(**options):
        collator = Curriculum()
        lengthen = tiny.on("step_end", lambda **_: setattr(collator, "length", 7), 3)
        return train(tiny.model(), FreezeTopN(2, **options), lengthen, collator=collator, learning_rate=1e-3)

    tiny.assert_same_run(trained(cache_dir="cache"), trained(), 1e-5)
