"""Running one function of a benchmark in a process of its own. Import this before transformers.

A process that is to have a card, on a machine with no GPU, gets the tests' simulated one.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch

TESTS = Path(__file__).resolve().parents[1] / "tests"
sys.path.append(str(TESTS))
from helpers import card  # noqa: E402

GPU = torch.cuda.is_available()
if os.environ.get("ON_SIMULATED_CARD"):
    card.install()
HAS_CARD = torch.cuda.is_available()


def in_a_process(function, on_card=True, **job):
    """Call a function of the main script in a new process: with a card, or else on one core of the CPU."""
    changes = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    if on_card:
        changes = {} if GPU else {"ON_SIMULATED_CARD": "1"}
    command = [sys.executable, sys.argv[0], "--job", json.dumps([function.__name__, job])]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | changes)
    if done.returncode:
        sys.exit(f"{job} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def main_or_job(main):
    """Run the script's `main`, or the job that `in_a_process` has given this process."""
    if sys.argv[1:2] != ["--job"]:
        print(f"The card is {torch.cuda.get_device_name() if GPU else 'simulated'}.")
        main()
        return
    name, job = json.loads(sys.argv[2])
    print("\n" + json.dumps(getattr(sys.modules["__main__"], name)(**job)))
