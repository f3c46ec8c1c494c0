"""A real chat model, exported both ways and loaded where hf_freeze cannot be imported."""

import pytest
import torch

from helpers import chat_model, tiny
from helpers.exports import export, layout_of

WITHOUT_US = """
import sys
sys.modules["hf_freeze"] = None  # any import of it fails
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype="float32")

ids = torch.load("ids.pt")
models = {name: load(name) for name in ("whole", "exact")}
models["changes"] = PeftModel.from_pretrained(load(sys.argv[1]), "changes")
with torch.no_grad():
    torch.save({name: model(input_ids=ids).logits for name, model in models.items()}, "logits.pt")
tokenizer = AutoTokenizer.from_pretrained("whole")
chat = [{"role": "user", "content": sys.argv[2]}]
prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
print(tokenizer.decode(models["whole"].generate(**prompt, max_new_tokens=30)[0]))
"""


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize("way", chat_model.WAYS)
def test_smollm2_instruct_gives_the_trained_logits_without_hf_freeze(way):
    base = tiny.from_hub(chat_model.NAME)
    model, ids = chat_model.tune(way, "out", source=base)
    torch.save(torch.tensor([ids]), "ids.pt")
    with torch.no_grad():
        expected = model.eval()(input_ids=torch.tensor([ids], device=tiny.DEVICE)).logits.cpu()
    export("out", "whole")
    export("out", "exact", "--dtype", "float32")
    export("out", "changes", "--changes_only")
    assert layout_of("whole") == layout_of(base)

    result = tiny.command(base, chat_model.QUESTION, program=["-c", WITHOUT_US])
    assert result.stdout.rstrip().endswith(f"{chat_model.ANSWER}<|im_end|>"), result.stderr[-2000:]
    logits = torch.load("logits.pt")
    errors = {name: float((value - expected).norm() / expected.norm()) for name, value in logits.items()}
    print(errors)
    assert errors["changes"] < 1e-5 and errors["exact"] < 1e-4 and errors["whole"] < 0.03  # which is rounded to bf16
