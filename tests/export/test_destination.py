"""An export loses nothing, and leaves nothing that looks finished unless it is."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from helpers import tiny, two_ranks
from helpers.exports import digests_under, export, load, saved_base
from hf_freeze import FreezeError
from hf_freeze.checkpoints.files import shard_writer
from hf_freeze.cli import main
from hf_freeze.export import destination
from hf_freeze.export import export as exporting


@pytest.fixture(autouse=True)
def model():
    saved_base("model")


@pytest.mark.parametrize("out", ["model", "model/config.json", "."])
def test_an_out_that_holds_something_is_refused(out):
    before = digests_under(".")
    with pytest.raises(FreezeError, match="holds something"):
        export("model", out)
    assert digests_under(".") == before


@pytest.mark.parametrize("out", ["empty", "new/and/deep", "model/served"])
def test_an_empty_or_new_folder_gets_just_the_export(out):
    Path("empty").mkdir()
    export("model", out)
    assert load(out) and not list(Path().rglob("*unfinished*"))


@pytest.mark.parametrize(("path", "message"), [("gone", "not a folder"), ("empty", "has no weights")])
def test_what_is_no_checkpoint_is_refused(path, message):
    Path("empty").mkdir()
    with pytest.raises(FreezeError, match=message):
        export(path, "out")


def test_the_disk_is_checked_before_any_weight_is_written(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(2**40, 0, 2**26 + 1000))
    monkeypatch.setattr(shard_writer.ShardWriter, "write", pytest.fail)
    with pytest.raises(FreezeError, match="needs 64.1 MiB on the disk of out, which has 64.0 MiB"):
        export("model", "out")


def test_a_file_that_the_disk_has_changed_is_found_before_the_folder_gets_its_name(monkeypatch):
    def flip_a_bit(path):
        data = bytearray(path.read_bytes())
        data[-4] ^= 1
        path.write_bytes(data)

    monkeypatch.setattr(shard_writer, "_sync", flip_a_bit)
    with pytest.raises(FreezeError, match="did not verify"):
        export("model", "out")


def test_a_cast_that_overflows_is_refused():
    subject = tiny.model()
    with torch.no_grad():
        subject.model.norm.weight[0] = 7e4
    subject.save_pretrained("large")
    with pytest.raises(FreezeError, match="model.norm.weight came out with NaN or inf"):
        export("large", "out", "--dtype", "fp16")


def killed_at(folder, point, out):
    os.chdir(folder)
    owner, name = {"writing": (shard_writer, "_sync"), "naming": (destination.Destination, "finish")}[point]
    setattr(owner, name, lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    main(["export", "model", out])


@pytest.mark.slow
@pytest.mark.parametrize("out", ["new", "empty"])
@pytest.mark.parametrize("point", ["writing", "naming"])
def test_a_kill_leaves_no_folder_that_loads_and_the_next_export_clears_it_away(point, out):
    Path("empty").mkdir()
    process = two_ranks.fork(killed_at, os.getcwd(), point, out)
    process.join(120)
    (left,) = Path().rglob("*.unfinished")
    assert process.exitcode == -signal.SIGKILL and not Path("new").exists()
    assert not (left / "config.json").exists() and not Path(out, "config.json").exists()
    assert main(["export", "model", out]) == 0 and not left.exists()


def test_another_export_or_a_strangers_folder_in_the_way_is_left_alone():
    with destination.Destination(Path("out")).working(), pytest.raises(FreezeError, match="Another export"):
        exporting.export(exporting.Request(Path("model"), Path("out")))
    Path("out.unfinished").mkdir()
    Path("out.unfinished/notes.txt").touch()
    with pytest.raises(FreezeError, match="is not an export's"):
        export("model", "out")
