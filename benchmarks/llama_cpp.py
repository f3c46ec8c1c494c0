"""Does llama.cpp convert a whole export, answer as the model was taught, and stop?

python benchmarks/llama_cpp.py PATH/TO/convert_hf_to_gguf.py PATH/TO/llama-completion

It tunes SmolLM2-135M-Instruct with spaced layers, and again with streamed LoRA. Then it does the same with a small
random Gemma 2 that has a real SentencePiece vocabulary. It and the converter need sentencepiece and protobuf.
"""

import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from pydoc_data.topics import topics

import torch
from transformers import Gemma2Config, Gemma2ForCausalLM, GemmaTokenizer

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from helpers.chat_model import ANSWER, QUESTION, WAYS, tune

MOST_TOKENS = 200
GEMMA_TEMPLATE = (
    "{% for message in messages %}<start_of_turn>{{ 'user' if message.role == 'user' else 'model' }}\n"
    "{{ message.content }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
)


def run(*command):
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL
    )
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return done.stdout


def small_gemma(folder):
    """Save a base whose files are those of a published Gemma 2, and return its folder."""
    import sentencepiece

    folder.mkdir()
    lines = [*"\n".join(topics.values()).splitlines(), *[QUESTION, ANSWER] * 50]
    special = dict(pad_id=0, eos_id=1, bos_id=2, unk_id=3, eos_piece="<eos>", bos_piece="<bos>")
    special |= dict(
        control_symbols=["<start_of_turn>", "<end_of_turn>"], user_defined_symbols=["\n"], byte_fallback=True
    )
    as_it_is = dict(add_dummy_prefix=False, remove_extra_whitespaces=False, normalization_rule_name="identity")
    settings = dict(model_type="bpe", vocab_size=2048, minloglevel=2, **special, **as_it_is)
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(lines), model_writer=file, **settings)
    tokenizer = GemmaTokenizer.from_pretrained(folder, mask_token=None, add_bos_token=True)
    tokenizer.chat_template = GEMMA_TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = dict(hidden_size=128, intermediate_size=256, num_hidden_layers=16, num_attention_heads=4, head_dim=32)
    torch.manual_seed(0)
    config = Gemma2Config(
        **sizes, vocab_size=2048, num_key_value_heads=2, query_pre_attn_scalar=32, initializer_range=0.1
    )
    Gemma2ForCausalLM(config).bfloat16().save_pretrained(folder)
    return folder


def answer_after(way, is_gemma, folder, converter, program):
    if is_gemma:  # a random model needs more steps
        tune(way, folder / "out", source=small_gemma(folder / "base"), steps=150)
    else:
        tune(way, folder / "out")
    print(run(sys.executable, "-m", "hf_freeze", "export", folder / "out", folder / "whole"))
    run(sys.executable, converter, folder / "whole", "--outfile", folder / "model.gguf")
    chat = ["--jinja", "--single-turn", "--prompt", QUESTION, "--no-display-prompt"]
    return run(program, "--model", folder / "model.gguf", *chat, "--temp", 0, "--n-predict", MOST_TOKENS).strip()


def main():
    converter, program = sys.argv[1:]
    for is_gemma, way in product((True, False), WAYS):
        with tempfile.TemporaryDirectory() as folder:
            answer = answer_after(way, is_gemma, Path(folder), converter, program)
        print(f"{'Gemma 2' if is_gemma else 'SmolLM2'}, {way}: {answer!r}")
        if answer != f"{ANSWER} [end of text]":
            sys.exit("That is not the answer that it was taught, or it did not stop.")


if __name__ == "__main__":
    main()
