"""Does each job that `hf-freeze plan --write` writes run in its framework, and train what it says?

python benchmarks/written_jobs.py llamafactory PATH/TO/ITS/ENVIRONMENT

The framework is trl, llamafactory, axolotl or swift. Each pins its own transformers, so it has an environment of its
own, with hf_freeze installed. The jobs are for Qwen2.5-7B on a 24 GB card. They run for two steps with a tiny model of
that depth: on the GPU if there is one, and else on the tests' simulated card.
"""

import os
import sys
import tempfile
from pathlib import Path

from on_a_card import GPU, TESTS, card

# isort: split
from helpers import jobs
from helpers.models import reported

MODEL = "qwen2.5-7b"
MACHINE = "--gpus 1 --gpu_memory 24GB --host_memory 64GB".split()


def write_jobs(framework):
    """Write every recipe, and return for each its file, its command and the recipe."""
    words = [reported(MODEL, dtype="bfloat16"), *MACHINE, "--for", framework, *"--seq_len 1024 --max_steps 2".split()]
    written = []
    for number in range(1, len(jobs.plan(*words)["recipes"]) + 1):
        path = f"job{number}.yaml"
        plan = jobs.plan(*words, "--write", path, "--recipe", number)
        assert jobs.plan(path, *MACHINE)["fits"], path
        written.append((path, plan["command"], plan["recipes"][number - 1]))
    return written


def main():
    framework, programs = sys.argv[1], Path(sys.argv[2]).resolve() / "bin"
    failures = 0
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        written = write_jobs(framework)
        jobs.replace_by_stand_in(MODEL)
        os.environ.update(PYTHONPATH=str(TESTS), AXOLOTL_DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
        if not GPU:
            os.environ["CUDA_VISIBLE_DEVICES"] = "0"
            card.pass_on_to_children()
        for path, command, recipe in written:
            jobs.with_own_data(path, framework, output_dir=f"out-{path}")
            is_on_host = recipe["caveats"] and recipe["caveats"][0].startswith("trains in")
            # The tiny model is to be as short of room as the real one.
            result = jobs.start(command + " --freeze_gpu_memory 100MB" * bool(is_on_host), programs)
            said = result.stdout + result.stderr
            if result.returncode:
                outcome = f"FAILED\n{Path(path).read_text()}{result.stdout[-1500:]}{result.stderr[-4000:]}"
            elif is_on_host and ("on the host, for lack of room" not in said or "loaded as it is called" in said):
                outcome = f"FAILED: not streamed in sweeps\n{said[-4000:]}"
            else:
                changed = jobs.what_changed(f"out-{path}", MODEL)
                outcome = "as planned" if changed == jobs.what_should_change(recipe) else f"FAILED: changed {changed}"
            failures += outcome != "as planned"
            print(f"{framework}, {recipe['name']}: {outcome}", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
