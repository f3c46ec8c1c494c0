"""No feature reads data that runs the user's code, and plain data is read only in part."""

import random

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from helpers import tiny
from helpers.alarms import alarms
from helpers.batches import ragged
from helpers.data_sources import AugmentedDataset, AugmentedStream, as_table, augmented_table
from hf_freeze import FreezeError, FreezeTopN
from hf_freeze.data.plain_data import drawn_rows, sequence_lengths

SOURCES = [AugmentedDataset, AugmentedStream, augmented_table]


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("options", [{}, dict(cache_dir="cache"), dict(stream_weights=True)], ids=str)
@pytest.mark.parametrize("lora", [False, True])
def test_a_run_reads_just_what_a_stock_one_does(source, options, lora):
    def run(*callbacks):
        subject = tiny.model(tie_word_embeddings=True)
        subject = tiny.with_lora(subject) if lora else subject
        data, eval_data = source(tiny.samples(32)), source(tiny.samples(4))
        subject = subject if callbacks else tiny.by_hand(subject, *tiny.llama_prefix())
        trained = tiny.train(subject, *callbacks, data=data, eval_data=eval_data)
        return trained, data.augment.reads, eval_data.augment.reads

    ours, stock = run(FreezeTopN(2, gpu_memory="24GB", **options)), run()
    assert ours[1:] == stock[1:]
    tiny.assert_same_run(ours[0], stock[0], 1e-4 if "cache_dir" in options else 0)


@pytest.mark.parametrize("source", SOURCES)
def test_the_prediction_learns_the_length_from_a_real_batch(source):
    def codes(length):
        data = source(tiny.samples(length=length))
        return alarms(lambda: tiny.train(tiny.model(), FreezeTopN(2, gpu_memory="2MB"), data=data, use_cpu=True))

    assert codes(10) == set() and codes(1000) == {"does-not-fit"}


def test_auto_asks_for_the_length_and_reads_nothing():
    data = AugmentedDataset(tiny.samples())
    with pytest.raises(FreezeError, match="--freeze_seq_len"):
        tiny.train(tiny.model(), FreezeTopN("auto", gpu_memory="80GB"), data=data)
    assert data.augment.reads == 0


@pytest.mark.parametrize("seed", range(10))
def test_drawn_rows_are_distinct_rows_of_any_nesting_of_plain_data(seed):
    draw, made = random.Random(seed), iter(range(10**6))

    def nested(depth):
        if not depth:
            rows = [{"input_ids": [next(made)] * draw.randint(1, 4), "text": "t"} for _ in range(draw.randint(2, 9))]
            return draw.choice([list, tuple, as_table, lambda rows: as_table(rows).shuffle(seed=0)])(rows)
        inner = ConcatDataset([nested(depth - 1), nested(depth - 1)])
        return draw.choice([inner, Subset(inner, draw.sample(range(len(inner)), len(inner) - 1))])

    data, most = nested(draw.randint(0, 2)), draw.randint(1, 30)
    every_row = {tuple(map(int, data[index]["input_ids"])) for index in range(len(data))}
    drawn = list(drawn_rows(data, ("input_ids", "labels"), most))
    distinct = {tuple(map(int, row["input_ids"])) for row in drawn}
    assert len(distinct) == len(drawn) == min(most, len(data)) and distinct <= every_row
    assert all(row.keys() == {"input_ids"} for row in drawn)


def test_lengths_draw_no_random_number_and_need_tokens():
    before = random.getstate(), torch.get_rng_state().tolist()
    assert sorted(sequence_lengths(as_table(ragged(6)))) == [5, 6, 7, 8, 9, 10]
    assert sequence_lengths(as_table([{"text": "a"}])) == sequence_lengths([{"text": "a"}]) == []
    assert (random.getstate(), torch.get_rng_state().tolist()) == before
