"""Does llama.cpp convert a whole export, answer as the model was taught, and stop?

python benchmarks/llama_cpp.py PATH/TO/convert_hf_to_gguf.py PATH/TO/llama-completion

It tunes SmolLM2-135M-Instruct with spaced layers, and again with streamed LoRA. The converter needs sentencepiece.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from helpers.chat_model import ANSWER, QUESTION, WAYS, tune

MOST_TOKENS = 200


def run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    return done.stdout


def answer_after(way, folder, converter, program):
    tune(way, folder / "out")
    print(run(sys.executable, "-m", "hf_freeze", "export", folder / "out", folder / "whole"))
    run(sys.executable, converter, folder / "whole", "--outfile", folder / "model.gguf")
    chat = ["--jinja", "--single-turn", "--prompt", QUESTION, "--no-display-prompt"]
    return run(program, "--model", folder / "model.gguf", *chat, "--temp", 0, "--n-predict", MOST_TOKENS).strip()


def main():
    converter, program = sys.argv[1:]
    for way in WAYS:
        with tempfile.TemporaryDirectory() as folder:
            answer = answer_after(way, Path(folder), converter, program)
        print(f"{way}: {answer!r}")
        if answer != f"{ANSWER} [end of text]":
            sys.exit("That is not the answer that it was taught, or it did not stop.")


if __name__ == "__main__":
    main()
