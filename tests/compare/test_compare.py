"""`hf-freeze compare` beside a plain loop, for all that an export takes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from helpers import card, data_files, tiny
from helpers.comparing import base, compared, tune
from helpers.data_files import assistant, user
from hf_freeze import FreezeTopN
from hf_freeze.checkpoints.files.loader_files import GENERATION_CONFIG
from hf_freeze.cli import main
from hf_freeze.compare import placed_model

TEXTS = [f"some {'very ' * index}ordinary text" for index in range(12)]
PROMPTS = [(f"say {index}:", f" it is {index}{'!' * (index % 5)}") for index in range(12)]


@pytest.fixture(autouse=True)
def files():
    data_files.write_rows(({"text": text} for text in TEXTS), "texts.jsonl")
    data_files.write_rows(({"prompt": prompt, "completion": answer} for prompt, answer in PROMPTS), "prompts.jsonl")


def plain_samples():
    """For each file, each sample's tokens and the place of the first that is scored."""
    ids = lambda text: tiny.byte_tokenizer()(text)["input_ids"]  # noqa: E731
    return [[(ids(text), 1) for text in TEXTS], [(ids(p + a + "</s>"), len(p)) for p, a in PROMPTS]]


@torch.no_grad()
def plain_loop(model, reference, samples):
    """The two losses, the KL, and each sample's sums."""
    sums = []
    for ids, first in samples:
        own, theirs = (
            each(input_ids=torch.tensor([ids], device=each.device)).logits[0, first - 1 : -1].cpu().log_softmax(-1)
            for each in (model, reference)
        )
        losses = (
            torch.nn.functional.nll_loss(each, torch.tensor(ids[first:]), reduction="sum") for each in (own, theirs)
        )
        sums.append([*map(float, losses), float((theirs.exp() * (theirs - own)).sum()), len(ids) - first])
    sums = np.array(sums)
    return sums[:, :3].sum(0) / sums[:, 3].sum(), sums


def assert_as_a_plain_loop(model, path="out", tolerance=1e-3):
    found = compared(path, "--data", "texts.jsonl", "prompts.jsonl")
    reference = AutoModelForCausalLM.from_pretrained("base").eval()
    for result, samples in zip(found["results"], plain_samples(), strict=True):
        expected, _ = plain_loop(model, reference, samples)
        assert [result["loss"], result["base_loss"], result["kl"]] == pytest.approx(expected, abs=tolerance)
        assert result["kl"] > 0.003 and result["model"] == path
    assert [result["stopped"] is None for result in found["results"]] == [True, False] and not found["findings"]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("cohere", {"logit_scale": 0.5}),
        ("qwen3_moe", {}),
    ],
)
def test_a_whole_model_has_the_figures_of_a_plain_loop_and_no_input_changes(kind, changes):
    model = tune(base(kind, **changes))
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert_as_a_plain_loop(model)
    assert before == {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("changes_only", [[], ["--changes_only"]])
def test_an_export_finds_its_base(changes_only):
    model = tune(base())
    assert main(["export", "out", "served", *changes_only]) == 0
    assert_as_a_plain_loop(model, "served")


def test_an_adapter_is_not_merged(monkeypatch):
    from peft.tuners.lora import Linear

    model = tune(tiny.with_lora(base()), learning_rate=0.03)
    monkeypatch.setattr(Linear, "get_delta_weight", pytest.fail)
    assert_as_a_plain_loop(model)


def test_qlora_is_scored_on_the_4_bit_weights_that_it_trained_on():
    pytest.importorskip("bitsandbytes")
    base(hidden_size=64, intermediate_size=128)
    packing = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    packed = AutoModelForCausalLM.from_pretrained("base", quantization_config=packing, device_map=tiny.DEVICE)
    assert_as_a_plain_loop(tune(tiny.with_lora(packed)), tolerance=5e-3)


@pytest.mark.parametrize("wrap", [lambda model: model, tiny.with_lora])
def test_a_streamed_model_has_the_same_figures(wrap, monkeypatch):
    model = tune(wrap(base()), learning_rate=0.03)
    streamed, stream = [], placed_model._stream
    monkeypatch.setattr(placed_model, "_FOR_WEIGHTS", 0)
    monkeypatch.setattr(placed_model, "_stream", lambda *args: streamed.append(stream(*args)))
    assert_as_a_plain_loop(model)
    assert len(streamed) == 2


@pytest.mark.card
def test_one_model_is_on_the_card_at_a_time_and_one_that_is_larger_than_the_card_is_streamed():
    model = base(hidden_size=256, intermediate_size=2048, num_hidden_layers=8, initializer_range=0.02)
    model.save_pretrained("copy")
    n_bytes = sum(weight.nbytes for weight in model.parameters())
    words = ["copy", "--base", "base", "--data", data_files.write_rows([{"text": "short"}] * 2)]
    with card.measured() as resident:
        first = compared(*words)["results"][0]
    with card.measured(capacity=n_bytes // 2):
        second = compared(*words)["results"][0]
    assert n_bytes < resident.peak < 1.1 * n_bytes
    assert second["loss"] == pytest.approx(first["loss"], abs=1e-5) and second["kl"] == pytest.approx(0, abs=1e-5)


def test_the_standard_error_is_that_of_drawing_other_samples():
    model = tune(base())
    result = compared("out", "--data", "prompts.jsonl")["results"][0]
    _, sums = plain_loop(model, AutoModelForCausalLM.from_pretrained("base"), plain_samples()[1])
    drawn = sums[np.random.default_rng(0).integers(len(sums), size=(4000, len(sums)))].sum(1)
    assert result["standard_error"] == pytest.approx(((drawn[:, 0] - drawn[:, 1]) / drawn[:, 3]).std(), rel=0.15)


def test_of_a_chat_only_the_answers_are_scored():
    model = AutoModelForCausalLM.from_pretrained(
        data_files.tiny_model("chat", "base", initializer_range=0.2), dtype="float32"
    )
    tokenizer = AutoTokenizer.from_pretrained("base")
    chat = [{"role": "system", "content": "s"}, user("one"), assistant("first"), user("two"), assistant("second")]
    ids = tokenizer(tokenizer.apply_chat_template(chat, tokenize=False), return_tensors="pt")["input_ids"]
    labels = torch.full_like(ids, -100)
    for answer in ("first", "second"):
        wanted = tokenizer(f"{answer}<|im_end|>\n", return_tensors="pt")["input_ids"][0]
        start = next(place for place in range(ids.numel()) if ids[0, place : place + len(wanted)].equal(wanted))
        labels[0, start : start + len(wanted)] = wanted
    model.save_pretrained("copy")
    result = compared("copy", "--base", "base", "--data", data_files.write_rows([{"messages": chat}]))["results"][0]
    assert result["loss"] == pytest.approx(model(input_ids=ids, labels=labels).loss.item(), abs=1e-3)


def test_answers_stop_where_the_saved_config_says_and_are_shown_as_text(capsys):
    tokenizer = tiny.byte_tokenizer()
    ids = [torch.tensor(tokenizer(f"say {index % 10}: yes</s>")["input_ids"]) for index in range(16)]
    tune(
        base(initializer_range=0.02), FreezeTopN(0), data=[dict(input_ids=row, labels=row) for row in ids], max_steps=60
    )
    data = data_files.write_rows(
        [{"prompt": f"say {index}:", "completion": " yes"} for index in range(9)], "\x1b[2J.jsonl"
    )
    assert main(["compare", "out", "--data", data]) == 0
    printed = capsys.readouterr().out
    assert "8 of 8" in printed and 'out: "  y e s"' in printed and "the base:" in printed and "\x1b" not in printed
    Path("out", GENERATION_CONFIG).write_text('{"eos_token_id": 1}')
    assert compared("out", "--data", data)["results"][0]["stopped"] == 0  # though an export would mend that
    Path("out", GENERATION_CONFIG).write_text('{"eos_token_id": 2}')
    longest = AutoModelForCausalLM.from_pretrained("out").config.max_position_embeddings
    rows = [{"prompt": prompt, "completion": " yes"} for prompt in ("say 1:", "say 2:", "x" * (longest - 3))]
    assert compared("out", "--data", data_files.write_rows(rows))["results"][0]["stopped"] == 2


def test_a_ruined_model_gives_status_1_and_one_that_has_only_forgotten_does_not():
    tokenizer = tiny.byte_tokenizer()
    rows = [torch.tensor(tokenizer(TEXTS[0])["input_ids"])] * 8
    tune(
        base(initializer_range=0.02),
        FreezeTopN(0),
        data=[dict(input_ids=row, labels=row) for row in rows],
        max_steps=60,
    )
    data_files.write_rows([{"text": TEXTS[0]}] * 2, "own.jsonl")
    data_files.write_rows([{"text": "0123456789"}, {"text": "9876543210"}], "other.jsonl")
    gain, forgetting = compared("out", "--data", "own.jsonl", "other.jsonl")["results"]
    assert gain["change"] < -1 < 1 < forgetting["change"]
    assert [item["code"] for item in compared("out", "--data", "other.jsonl", status=1)["findings"]] == ["far-worse"]

    broken = AutoModelForCausalLM.from_pretrained("base")
    broken.lm_head.weight.data.fill_(float("nan"))
    broken.save_pretrained("broken")
    found = compared("broken", "out", "--base", "base", "--data", "own.jsonl", status=1)
    assert [result["model"] for result in found["results"]] == ["out"] and found["findings"][0][
        "code"
    ] == "corrupt-save"


def test_a_grown_vocabulary_gets_no_kl_and_a_line_says_why():
    from peft import LoraConfig, get_peft_model

    model = base()
    model.resize_token_embeddings(tiny.VOCAB + 4)
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
    model = tune(get_peft_model(model, config), FreezeTopN(0))
    found = compared("out", "--data", "texts.jsonl")
    (loss, _, _), _ = plain_loop(model, model, plain_samples()[0])
    assert found["results"][0]["loss"] == pytest.approx(loss, abs=1e-3) and found["results"][0]["kl"] is None
    assert "different vocabularies" in found["findings"][0]["message"]


def test_all_has_each_checkpoint_once_and_the_plot_their_losses(monkeypatch):
    figure = pytest.importorskip("matplotlib.figure").Figure
    drawn, save = [], figure.savefig
    monkeypatch.setattr(
        figure, "savefig", lambda self, *args, **kwargs: (drawn.append(self), save(self, *args, **kwargs))
    )
    tune(base(), FreezeTopN(2, slim_checkpoints=True), max_steps=4, save_strategy="steps", save_steps=2)
    results = compared("out", "--all", "--data", "texts.jsonl", "--plot", "losses.png")["results"]
    assert [(result["model"], result["step"]) for result in results] == [
        ("out/checkpoint-2", 2),
        ("out/checkpoint-4", 4),
    ]
    points = [[0, results[0]["base_loss"]], *([result["step"], result["loss"]] for result in results)]
    assert drawn[0].axes[0].lines[0].get_xydata().tolist() == points
    assert Path("losses.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gone --data texts.jsonl", "gone is not a folder"),
        ("base --data gone.jsonl", "no file gone.jsonl"),
        ("base --data texts.jsonl", "as --base"),
        ("base --base base --data texts.jsonl --plot texts.jsonl", "must end in"),
        ("classifier --base base --data texts.jsonl", "Only causal language models"),
    ],
)
def test_what_cannot_be_compared_is_refused(words, message, capsys):
    base()
    tiny.transformers.AutoModelForSequenceClassification.from_pretrained("base").save_pretrained("classifier")
    assert main(["compare", *words.split()]) == 2 and message in capsys.readouterr().err


def test_an_exports_card_gets_the_comparison_the_data_and_the_licence(capsys):
    tune(base())
    Path("base/README.md").write_text("---\nlicense: apache-2.0\nlicense_link: /home/me/secret\n---\n")
    Path("out/README.md").write_text(
        "---\ndatasets:\n- owner/chats\n- data/own.jsonl\n---\n" + "More information needed" * 3
    )
    assert main(["export", "out", "nothing", "--data", "gone.jsonl"]) == 2 and not Path("nothing").exists()
    assert main(["export", "out", "served", "--data", str(Path("texts.jsonl").resolve())]) == 0
    result, written = compared("served", "--data", "texts.jsonl")["results"][0], ModelCard.load("served/README.md")
    assert f"| texts.jsonl | {result['loss']:.3f} | {result['base_loss']:.3f} |" in written.text
    assert (written.data.license, written.data.datasets) == ("apache-2.0", ["owner/chats"])
    assert "/home" not in str(written) and str(Path.cwd()) not in str(written)
    shutil.rmtree("base")
    assert main(["export", "out", "alone", "--data", "texts.jsonl"]) == 0
    assert "was not compared" in capsys.readouterr().out
