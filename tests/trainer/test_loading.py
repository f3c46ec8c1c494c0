"""Under `hf-freeze run --freeze_stream_weights`, a framework's device map is dropped, and the user's is not."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from hf_freeze.launching.job_files import names_device_map
from hf_freeze.trainer import streamed_loading


def device_map_when_called_from(module, args=None):
    """The device map that from_pretrained gets if code in a module of this name asks for "auto"."""
    scope = {"__name__": module, "load": streamed_loading.load_for_streaming, "from_pretrained": lambda **given: given}
    exec("def call(args): return load(from_pretrained, device_map='auto')", scope)
    return scope["call"](args)["device_map"]


def test_whose_device_map_it_is(monkeypatch):
    for framework in ("trl.trainer.utils", "llamafactory.model.loader", "axolotl.loaders.model", "swift.model"):
        assert device_map_when_called_from(framework) is None
    assert device_map_when_called_from("__main__") == "auto"
    config = SimpleNamespace(model_init_kwargs={"device_map": "auto"})
    assert device_map_when_called_from("trl.trainer.sft_trainer", config) == "auto"
    monkeypatch.setattr(streamed_loading, "command_names_device_map", lambda: True)
    assert device_map_when_called_from("axolotl.loaders.model") == "auto"


@pytest.mark.parametrize(
    ("words", "job", "expected"),
    [
        (["--device_map", "auto"], "", True),
        (["--device-map=cuda:0"], "", True),
        (["--model_init_kwargs", '{"device_map": {"": 0}}'], "", True),
        (["--model_init_kwargs", '{"device_map": null}'], "", False),
        ([], "\ufeffdevice_map: sequential\r\n", True),
        ([], "# device_map: auto\ndevice_map:\nlora_r: 8\n", False),
        ([], "device_map:  null\n", False),
    ],
)
def test_a_command_or_its_job_file_names_a_device_map(words, job, expected):
    Path("job.yaml").write_text(job, "utf-8")
    assert names_device_map(["axolotl", "train", "job.yaml", *words]) == expected
