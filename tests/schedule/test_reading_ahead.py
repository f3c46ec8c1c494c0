"""Predicting later batches changes nothing: not the samples, the random numbers, the metrics or a resume."""

import gc
import queue

import pytest
import torch
from torch.utils.data import Dataset, IterableDataset, Subset
from transformers import DataCollatorForLanguageModeling, DataCollatorWithFlattening

from helpers import tiny
from helpers.batches import padding, ragged
from helpers.streaming import assert_identical, loader, passes, streamed, train, trust
from hf_freeze import FreezeTopN
from hf_freeze.schedule import sweep_sizes


@pytest.fixture(autouse=True)
def whole_epochs(monkeypatch):
    monkeypatch.setattr(sweep_sizes, "window_tokens", lambda _: 10**6)


def as_table(rows):
    from datasets import Dataset

    return Dataset.from_list([{name: value.tolist() for name, value in row.items()} for row in rows])


def library_collator(**settings):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.mask_token = "z"
    return DataCollatorForLanguageModeling(tokenizer, **{"mlm": False, **settings})


BY_LENGTH = {"train_sampling_strategy": "group_by_length"} if tiny.V5 else {"group_by_length": True}
PLAIN_SOURCES = {
    "a list": lambda: dict(data=tiny.samples(24), collator=None),
    "a list and a collator of one's own": lambda: dict(data=ragged(24)),
    "a part of a list": lambda: dict(data=Subset(ragged(40), range(5, 29))),
    "a table": lambda: dict(data=as_table(ragged(24)), collator=library_collator()),
    "a table of tensors": lambda: dict(data=as_table(ragged(24)).with_format("torch")),
    "padded to a multiple": lambda: dict(data=ragged(24), collator=library_collator(pad_to_multiple_of=8)),
    "flattened": lambda: dict(data=as_table(ragged(24)), collator=DataCollatorWithFlattening()),
    "grouped by length": lambda: dict(data=ragged(24), **BY_LENGTH),
    "in workers": lambda: dict(data=ragged(24), dataloader_num_workers=1),
    "an unseeded sampler": lambda: dict(data=ragged(24), accelerator_config={"use_seedable_sampler": False}),
}


@pytest.mark.parametrize("source", PLAIN_SOURCES)
def test_plain_data_at_batch_size_one_takes_a_whole_epoch_in_a_visit(source, capsys):
    load, settings = loader(), dict(per_device_train_batch_size=1, max_steps=30)
    run = train(load(), streamed(), **settings, **PLAIN_SOURCES[source]())
    assert_identical(run, train(load(), FreezeTopN(4), **settings, **PLAIN_SOURCES[source]()))
    # The control pass, and a visit for each of the two epochs.
    assert passes(run.model) == 3 and "loaded as it is called" not in capsys.readouterr().err


class Logged(Dataset):
    """It notes each read, with the step at which it came."""

    def __init__(self, log):
        self.rows, self.log = ragged(12), log

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.log.append(index)
        return self.rows[index]


def logged_collator(log):
    return lambda rows: log.append(len(rows)) or padding()(rows)


def logged_sampler(log):
    class Backwards(torch.utils.data.Sampler):
        def __len__(self):
            return 12

        def __iter__(self):
            for index in reversed(range(12)):
                log.append(index)
                yield index

    return type("Sampling", (tiny.Trainer,), {"_get_train_sampler": lambda *_: Backwards()})


def logged_transform(log):
    def transform(batch):
        log.append(batch["input_ids"])
        return {"input_ids": list(map(torch.tensor, batch["input_ids"]))}

    return as_table(ragged(12)).with_transform(transform)


@pytest.mark.parametrize("options", [{"stream_weights": True}, {"cache_dir": "cache"}], ids=["streamed", "cached"])
@pytest.mark.parametrize(
    "with_log",
    [
        lambda log: dict(data=Logged(log)),
        lambda log: dict(data=logged_transform(log)),
        lambda log: dict(collator=logged_collator(log)),
        lambda log: dict(kind=logged_sampler(log)),
    ],
    ids=["data set", "transform", "collator", "sampler"],
)
def test_the_users_code_is_called_exactly_when_stock_trainer_calls_it(with_log, options):
    def calls(subject, *callbacks):
        log = []
        train(subject, *callbacks, tiny.on("step_end", lambda **_: log.append("step")), **with_log(log))
        return log

    load = loader()
    assert calls(load(), FreezeTopN(4, lint=False, **options)) == calls(load())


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
    assert passes(run.model) == 2 + 4 + 4 and "the collator is random" in capsys.readouterr().err


@pytest.mark.parametrize("seed", [None, 7])
def test_a_random_collator_of_the_librarys_draws_the_same_numbers(seed):
    load, masking = loader(), dict(mlm=True, mlm_probability=0.9, seed=seed)
    runs = [train(load(), ours, collator=library_collator(**masking)) for ours in (streamed(), FreezeTopN(4))]
    assert_identical(*runs)


def test_dropout_above_the_prefix_draws_the_same_numbers_and_a_resume_is_exact():
    load, saving = loader(), dict(save_strategy="steps", save_steps=4)
    reference = train(with_late_dropout(load()), FreezeTopN(4))
    assert_identical(train(with_late_dropout(load()), streamed(), **saving), reference)
    for step in (4, 8):
        resumed = train(with_late_dropout(load()), streamed(), resume=f"out/checkpoint-{step}", folder="again")
        tiny.assert_same_weights(resumed.model, reference.model)
        assert passes(resumed.model) <= 3


def test_metrics_are_trimmed_at_the_last_batch_and_no_earlier(monkeypatch):
    trust(monkeypatch, __name__)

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


class Stream(IterableDataset):
    def __init__(self, fails_at=None):
        self.fails_at, self.read = fails_at, []

    def __iter__(self):
        for index, sample in enumerate(ragged(99)):
            if index == self.fails_at:
                raise OSError("the stream broke")
            self.read.append(index)
            yield sample


def test_a_stream_is_read_once_and_a_visit_takes_one_steps_batches(capsys):
    load, ours, theirs = loader(), Stream(), Stream()
    run = train(load(), streamed(), data=ours, gradient_accumulation_steps=3)
    assert_identical(run, train(load(), FreezeTopN(4), data=theirs, gradient_accumulation_steps=3))
    assert ours.read == theirs.read and passes(run.model) == 1 + 10
    assert capsys.readouterr().err.count("the data set is not a list") == 1


def test_a_stream_that_each_step_feeds_is_never_waited_for():
    rows, waiting = iter(ragged(99)), queue.Queue()

    def feed(count=2, **_):
        for _ in range(count):
            waiting.put(next(rows))

    class Fed(IterableDataset):
        def __iter__(self):
            return iter(waiting.get_nowait, None)

    feed(6)
    assert train(loader()(), streamed(), tiny.on("step_end", feed), data=Fed()).state.global_step == 10


def test_a_callback_that_reads_the_evaluation_loader_takes_no_batch_from_training():
    def trained(freezing):
        reader = tiny.on("evaluate", lambda eval_dataloader, **_: lengths.append(len(list(eval_dataloader))))
        return train(load(), freezing, reader, eval_data=ragged(10), eval_strategy="steps", eval_steps=2)

    load, lengths = loader(), []
    assert_identical(trained(streamed()), trained(FreezeTopN(4)))
    assert lengths == [2] * 10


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


def with_swapped_rows():
    rows = ragged(60)
    swap = tiny.on("step_end", lambda **_: rows.__setitem__(slice(None), ragged(60, seed=1)), 3)
    return swap, dict(data=rows)


def with_a_changed_collator():
    collator = Curriculum()
    return tiny.on("step_end", lambda **_: setattr(collator, "length", 7), 3), dict(data=ragged(60), collator=collator)


def with_a_changed_layer():
    def change(model, **_):
        model.model.layers[0].input_layernorm.variance_epsilon = 0.1

    return tiny.on("step_end", change, 3), dict(data=ragged(60))


@pytest.mark.parametrize("changing", [with_swapped_rows, with_a_changed_collator, with_a_changed_layer])
def test_a_wrong_prediction_is_never_used_and_predicting_resumes(changing):
    def trained(freezing):
        callback, settings = changing()
        return train(load(), freezing, callback, max_steps=30, **settings)

    load = loader()
    with tiny.warned() as warnings:
        run = trained(streamed())
    assert_identical(run, trained(FreezeTopN(4)))
    assert passes(run.model) <= 12 and not warnings


def test_a_transform_that_is_set_in_mid_epoch_is_not_run_early(monkeypatch):
    def calls(freezing):
        log, table = [], as_table(ragged(40)).with_format("torch")

        def transform(batch):
            log.append(batch["input_ids"])
            return {"input_ids": list(map(torch.tensor, batch["input_ids"]))}

        setter = tiny.on("step_end", lambda train_dataloader, **_: train_dataloader.dataset.set_transform(transform), 3)
        train(load(), freezing, setter, data=table)
        return log

    load = loader()
    monkeypatch.setattr(sweep_sizes, "window_tokens", lambda _: 40)
    assert calls(streamed()) == calls(FreezeTopN(4, lint=False))


def test_predictions_that_keep_failing_waste_little_work(monkeypatch):
    trust(monkeypatch, __name__)

    def swap(state, **_):
        rows[:] = ragged(200, seed=state.global_step // 10)

    rows, subject, calls = ragged(200), loader()(), []
    subject.model.layers[0].mlp.register_forward_hook(lambda *_: calls.append(1))
    train(subject, streamed(), tiny.on("step_end", swap), data=rows, max_steps=100)
    # The first window is the whole run. Were each of the ten as long, there would be over 500.
    assert 100 <= len(calls) < 300


@pytest.mark.parametrize("options", [{"stream_weights": True}, {"cache_dir": "cache"}], ids=["streamed", "cached"])
def test_a_setting_that_changes_at_every_step_leaves_nothing_behind(options):
    def anneal(model, state, **_):
        model.config.router_aux_loss_coef = 1 / state.global_step
        if state.global_step in (12, 24):
            gc.collect()
            alive.append(sum(type(item) is torch.Tensor and item.shape == (2, 10, 32) for item in gc.get_objects()))

    alive = []
    tiny.train(tiny.model(), FreezeTopN(2, **options), tiny.on("step_end", anneal), max_steps=24)
    assert alive[1] <= alive[0] + 2


def test_the_cache_alone_never_runs_a_collator_of_ones_own_early():
    def trained(**options):
        collator = Curriculum()
        lengthen = tiny.on("step_end", lambda **_: setattr(collator, "length", 7), 3)
        return train(tiny.model(), FreezeTopN(2, **options), lengthen, collator=collator, learning_rate=1e-3)

    tiny.assert_same_run(trained(cache_dir="cache"), trained(), 1e-5)
