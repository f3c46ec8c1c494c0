"""Sound folders that look damaged, and folders of which nothing can be said."""

import argparse
import io
import os
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from helpers import tiny
from helpers.damage import rewrite
from hf_freeze import FreezeTopN, verify_checkpoint
from hf_freeze.checkpoints.files.stored_tensors import MAX_INDEX_BYTES
from hf_freeze.cli import main

KEY = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture(autouse=True)
def folder(isolated):
    return tiny.saved_model("m")


@pytest.mark.parametrize(
    ("kind", "parts"),
    [("llama", ("o_proj.weight", "down_proj.weight")), ("gpt2", ("c_proj.weight",)), ("mixtral", ("w2.weight",))],
)
def test_a_layer_that_starts_as_the_identity_is_a_warning(kind, parts):
    tiny.model(kind).save_pretrained("m")
    rewrite(lambda tensors: {k: t * 0 if ".3." in k and k.endswith(parts) else t for k, t in tensors.items()})
    report = verify_checkpoint("m")
    assert (report.verdict, tiny.codes(report.findings)) == ("ok", {"zero-matrix"})


def test_a_bias_that_bans_tokens_is_a_warning():
    tiny.model("phi").save_pretrained("m")
    rewrite(lambda tensors: tensors["lm_head.bias"].__setitem__(0, -torch.inf))
    report = verify_checkpoint("m")
    assert (report.verdict, tiny.codes(report.findings)) == ("ok", {"non-finite"})


@pytest.mark.parametrize(
    "packed",
    [
        {KEY: torch.full((384, 1), -1, dtype=torch.int16).view(torch.bfloat16), f"{KEY}.absmax": torch.ones(24)},
        {
            KEY: torch.ones(48, 16, dtype=torch.uint8),
            f"{KEY}_scale": torch.ones(48, 2),
            f"{KEY}_scale_2": torch.ones(()),
        },
    ],
    ids=["bitsandbytes in bf16 storage", "NVFP4"],
)
def test_packed_weights_are_not_taken_for_numbers(packed):
    rewrite(lambda tensors: tensors | packed)
    report = verify_checkpoint("m")
    assert (report.verdict, report.findings) == ("ok", []) and "quantized" in report.unchecked[0]


def test_a_damaged_variant_is_found():
    os.remove("m/model.safetensors")
    tiny.model().save_pretrained("m", variant="fp16", max_shard_size="40KB")
    next(Path("m").glob("model.fp16-00002*")).unlink()
    assert tiny.codes(verify_checkpoint("m").findings) == {"missing-file"}


def test_what_ds_to_universal_adds_is_passed_over():
    Path("m/global_step5_universal").mkdir()
    torch.save({}, "m/global_step5_universal/zero_pp_rank_0_mp_rank_00_model_states.pt")
    report = verify_checkpoint("m")
    assert report.findings == [] and "universal" in report.unchecked[0]


def test_the_legacy_format_with_tensors_inside_objects():
    torch.save(
        {"kept": argparse.Namespace(tensor=torch.ones(3)), "step": torch.ones(2)},
        "m/optimizer.pt",
        _use_new_zipfile_serialization=False,
    )
    assert (verify_checkpoint("m").findings, verify_checkpoint("m").unchecked) == ([], [])
    os.truncate("m/optimizer.pt", os.path.getsize("m/optimizer.pt") - 1)
    assert verify_checkpoint("m").verdict == "corrupt"


def test_a_later_nodes_placeholders_are_not_a_model():
    rewrite(lambda tensors: {key: torch.zeros(0) for key in tensors})
    assert verify_checkpoint("m").verdict == "corrupt"
    torch.save({}, "m/rng_state_8.pth")
    assert verify_checkpoint("m").verdict == "ok" and "later node" in verify_checkpoint("m").unchecked[0]


def distributed_state(ranks, tensors, planner_data=None):
    """An index as FSDP writes it. Each rank's file holds one item, at which all of its entries point."""
    from torch.distributed.checkpoint.filesystem import _StorageInfo
    from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties

    home, item = Path("m/optimizer_0"), io.BytesIO()
    home.mkdir()
    torch.save(torch.ones(1, 2), item)
    files = [f"__{rank}_0.distcp" for rank in range(ranks)]
    for name in files:
        (home / name).write_bytes(item.getvalue())
    described, places = {}, {}
    for name in (f"optimizer.state.model.layers.{index}.weight.exp_avg" for index in range(tensors)):
        chunks = [dcp.ChunkStorageMetadata(torch.Size([rank, 0]), torch.Size([1, 2])) for rank in range(ranks)]
        described[name] = dcp.TensorStorageMetadata(TensorProperties(torch.float32), torch.Size([ranks, 2]), chunks)
        places |= {MetadataIndex(name, [r, 0], r): _StorageInfo(files[r], 0, item.tell()) for r in range(ranks)}
    (home / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(described, planner_data, places)))
    return home


def test_the_limit_on_fsdps_index_is_far_above_70b_on_512_ranks():
    home = distributed_state(ranks=512, tensors=4)
    assert (home / ".metadata").stat().st_size / 4 * 963 * 3 < MAX_INDEX_BYTES / 2
    os.truncate(home / "__511_0.distcp", 100)
    assert verify_checkpoint("m").verdict == "corrupt"
    os.truncate(home / ".metadata", MAX_INDEX_BYTES + 1)
    report = verify_checkpoint("m")
    assert report.verdict == "ok" and "past our limit" in report.unchecked[0]


def test_an_index_of_over_100_mb_is_checked():
    home = distributed_state(ranks=512, tensors=4, planner_data=bytes(10**8))
    os.truncate(home / "__511_0.distcp", 100)
    assert (home / ".metadata").stat().st_size > 10**8
    assert [Path(finding.file).name for finding in verify_checkpoint("m").findings] == ["__511_0.distcp"]


def compressed(path):
    torch.save({"a": torch.ones(3)}, "plain.pt")
    with zipfile.ZipFile("plain.pt") as plain, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))


@pytest.mark.parametrize("write", [compressed, lambda path: path.write_bytes(pickle.dumps({"step": 1}))])
def test_state_in_a_form_that_we_do_not_know_is_not_checked(write):
    write(Path("m/optimizer.pt"))
    report = verify_checkpoint("m")
    assert (report.verdict, report.findings) == ("ok", []) and "optimizer.pt" in report.unchecked[0]


def test_weights_of_an_unknown_type_are_not_checked_unless_we_knew_them_before(capsys):
    def retype(path):
        path.write_bytes(path.read_bytes().replace(b'"F32"', b'"Q32"', 1))

    retype(Path("m/model.safetensors"))
    assert verify_checkpoint("m").verdict == "not-checked" and main(["verify", "m"]) == 2
    tiny.train(tiny.model(), FreezeTopN(2)).save_model()
    retype(Path("out/model.safetensors"))
    assert verify_checkpoint("out").verdict == "corrupt"


@pytest.mark.parametrize("closed", ["m", "m/model.safetensors", "m/config.json"])
def test_what_we_may_not_read_is_not_checked(closed):
    verify_checkpoint("m")  # for its imports, which another user may not be allowed to make
    os.chmod(".", 0o755)
    os.chmod("m/model.safetensors", 0o644)
    os.chmod(closed, 0)
    user = os.geteuid()
    os.seteuid(user or 65534)  # root may read anything
    try:
        report = verify_checkpoint("m")
    finally:
        os.seteuid(user)
        os.chmod(closed, 0o755)
    assert report.verdict == ("ok" if "config" in closed else "not-checked") and "Permission" in report.unchecked[0]
