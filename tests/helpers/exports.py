"""Running `hf-freeze export` in this process, and looking at what it wrote."""

import hashlib
import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from helpers import tiny
from hf_freeze import FreezeError, verify_checkpoint
from hf_freeze.cli import main

IDS = torch.stack([sample["input_ids"] for sample in tiny.samples(2)])


def export(checkpoint, out, *flags):
    """Export, and return the report. A refusal is raised, and has to leave nothing."""
    before = set(Path().rglob("*"))
    with redirect_stdout(io.StringIO()) as printed:
        status = main(["export", str(checkpoint), str(out), *map(str, flags), "--json"])
    report = json.loads(printed.getvalue())
    if status:
        assert status == 2 and set(Path().rglob("*")) == before
        raise FreezeError(report["findings"][0]["message"])
    assert tiny.codes(verify_checkpoint(out).findings) <= codes(report)
    return report


def codes(report):
    return {finding["code"] for finding in report["findings"]}


def load(folder, **options):
    """Load a model, of which no weight may be missing or left over."""
    model, info = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **{"dtype": "auto", **options})
    assert not any(info.values()), info
    return model


def logits(model):
    with torch.no_grad():
        return model.cpu().eval()(input_ids=IDS).logits


def tensors_in(folder):
    return {key: value for path in Path(folder).glob("*.safetensors") for key, value in load_file(path).items()}


def layout_of(folder):
    """Each key's file, dtype and shape."""
    files = Path(folder).glob("model*.safetensors")
    return {key: (path.name, value.dtype, value.shape) for path in files for key, value in load_file(path).items()}


def digests_under(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


def saved_base(folder="base", kind="llama", dtype=torch.float32, seed=0, **changes):
    """Save a tiny model in a few shards, with a tokenizer that has a chat template."""
    tiny.model(kind, seed, **changes).to(dtype).save_pretrained(folder, max_shard_size="40KB")
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def disturbed(model):
    """Add noise to the weights that would train."""
    torch.manual_seed(1)
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    return model
