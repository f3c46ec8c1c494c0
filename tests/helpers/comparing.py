"""A tiny base, a run on it, and `hf-freeze compare` in this process."""

import io
import json
from contextlib import redirect_stdout

import pytest
from transformers import AutoModelForCausalLM

from helpers import tiny
from hf_freeze import FreezeTopN
from hf_freeze.cli import main


def base(kind="llama", **changes):
    tiny.model(kind, **{"initializer_range": 0.2, "eos_token_id": 2, **changes}).save_pretrained("base")
    tiny.byte_tokenizer().save_pretrained("base")
    return AutoModelForCausalLM.from_pretrained("base")


def tune(model, freezing=None, **changes):
    run = tiny.train(model, freezing or FreezeTopN(2), **changes)
    run.save_model()
    return run.model.eval()


def compared(*words, status=0):
    with redirect_stdout(io.StringIO()) as printed:
        assert main(["compare", *map(str, words), "--json"]) == status
    return json.loads(printed.getvalue(), parse_constant=pytest.fail)
