"""What a run tells its tracker, read from real TensorBoard files."""

import json
import time
from pathlib import Path

import pytest
import torch

from helpers import tiny
from hf_freeze import FreezeTopN
from hf_freeze.storage.layer_copy import LayerCopy


def tracked(freezing, **changes):
    """Train, and return TensorBoard's values by tag, and the settings that it was given."""
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    settings = dict(report_to=["tensorboard"], logging_strategy="steps", logging_steps=2, max_steps=4, **changes)
    tiny.train(tiny.model(num_hidden_layers=8), freezing, **settings)
    (path,) = Path().rglob("events.out.tfevents.*")
    events = reader.EventAccumulator(str(path)).Reload()
    scalars = {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}
    return scalars, json.loads(events.Tensors("args/text_summary")[0].tensor_proto.string_val[0])


def test_the_tracker_gets_the_freeze_as_settings_and_the_terminals_figures(capsys):
    scalars, settings = tracked(FreezeTopN(0.25, train_every=5), save_strategy="steps", save_steps=4)
    said = capsys.readouterr().err
    assert (settings["freeze_top_layers"], settings["freeze_train_every"]) == (2, 5)
    assert (scalars["train/freeze_top_layers"], scalars["train/freeze_train_every"]) == ([2], [5])
    first, second = scalars["train/tokens_per_second"]
    speed = float(said.partition(" tokens a second")[0].rpartition(" ")[2].replace(",", ""))
    assert 2 / (1 / first + 1 / second) == pytest.approx(speed, abs=1)
    assert len(scalars["train/peak_host_memory_gib"]) == 2 and "train/copy_wait_share" not in scalars
    if torch.cuda.is_available():
        assert scalars["train/peak_gpu_memory_gib"][-1] == pytest.approx(
            torch.cuda.max_memory_allocated() / 2**30, abs=1e-3
        )
    assert b"hf_freeze" not in Path("out/checkpoint-4/training_args.bin").read_bytes()


@pytest.mark.cpu
def test_a_streamed_run_tells_the_share_of_its_time_that_it_waited_for_copies(monkeypatch, capsys):
    # A clock that moves only while a copy is awaited, or a loss is computed.
    now, finish, loss = [0.0], LayerCopy.finish, torch.nn.functional.cross_entropy
    spent = {finish: 0, loss: 0}

    def slowed(function, seconds):
        def call(*args, **kwargs):
            now[0] += seconds
            spent[function] += seconds
            return function(*args, **kwargs)

        return call

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(LayerCopy, "finish", slowed(finish, 1))
    monkeypatch.setattr(torch.nn.functional, "cross_entropy", slowed(loss, 3))
    scalars, _ = tracked(FreezeTopN(6, stream_weights=True, lint=False))
    share = spent[finish] / now[0]
    assert 0.2 < share < 0.95 and f"waited for copies {share:.0%} of the time" in capsys.readouterr().err
    assert min(scalars["train/copy_wait_share"]) <= share <= max(scalars["train/copy_wait_share"]) + 1e-3
