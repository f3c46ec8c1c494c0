"""Do an ordinary job's micro-batches share the streamed layers' copies in this framework, with the resident result?

python benchmarks/admitted_jobs.py llamafactory PATH/TO/ITS/ENVIRONMENT

The framework is trl, llamafactory, axolotl or swift, in an environment of its own with hf_freeze installed. Each job
runs streamed and resident, on the GPU if there is one and else on the tests' simulated card, with a tiny model.
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import yaml

from on_a_card import GPU, TESTS, card

# isort: split
import peft
from safetensors.torch import load_file

from helpers import jobs, tiny

MODEL = "qwen2.5-7b"
STEPS = dict(max_steps=2, gradient_accumulation_steps=4, gradient_checkpointing=True, learning_rate=0.1, seed=1)
USUAL = dict(**STEPS, per_device_train_batch_size=1, optim="sgd", logging_steps=1, report_to="none")
ADAPTER = dict(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
COMMANDS = {
    "trl": "trl sft --config {}",
    "llamafactory": "llamafactory-cli train {}",
    "axolotl": "axolotl train {} --launcher python",
    "swift": "swift sft {}",
}
JOBS = {
    "trl": dict(**USUAL, model_name_or_path=MODEL, dtype="bfloat16", use_peft=True, lora_dropout=0.0),
    "llamafactory": dict(**USUAL, model_name_or_path=MODEL, stage="sft", do_train=True, finetuning_type="lora"),
    "swift": dict(**USUAL, model=MODEL, tuner_type="lora", lora_dropout=0.0, dataloader_num_workers=0),
    "axolotl": dict(
        **STEPS,
        base_model=MODEL,
        micro_batch_size=1,
        optimizer="sgd",
        adapter="lora",
        lora_r=8,
        lora_alpha=16,
        lora_model_dir="adapter",  # since axolotl does not seed a new one
    ),
}


def train(framework, programs, streams):
    """Run the job, and return what it printed and the adapter that it saved."""
    folder, path = f"out-{streams}", "job.yaml"
    Path(path).write_text(yaml.safe_dump(JOBS[framework] | {"bf16": True}))
    jobs.with_own_data(path, framework, output_dir=folder)
    shutil.rmtree("last_run_prepared", ignore_errors=True)
    ours = "--freeze_stream_weights --freeze_gpu_memory 256MB" if streams else "--freeze_rounding stochastic"
    result = jobs.start(f"hf-freeze run {COMMANDS[framework].format(path)} --freeze_top_layers 0 {ours}", programs)
    if result.returncode:
        sys.exit(f"{framework} failed:\n{result.stdout[-1500:]}{result.stderr[-4000:]}")
    saved = min(Path(folder).rglob("adapter_model.safetensors"), key=lambda path: len(path.parts))
    return result.stdout + result.stderr, load_file(saved)


def main():
    framework, programs = sys.argv[1], Path(sys.argv[2]).resolve() / "bin"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path(MODEL).mkdir()
        jobs.replace_by_stand_in(MODEL, depth=4)
        adapted = peft.get_peft_model(tiny.AutoModelForCausalLM.from_pretrained(MODEL), peft.LoraConfig(**ADAPTER))
        adapted.save_pretrained("adapter")
        os.environ.update(PYTHONPATH=str(TESTS), AXOLOTL_DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
        if not GPU:
            os.environ["CUDA_VISIBLE_DEVICES"] = "0"
            card.pass_on_to_children()
        said, streamed = train(framework, programs, streams=True)
        _, resident = train(framework, programs, streams=False)
    learnt = [key for key in resident if "lora_B" in key]
    gap = max((streamed[key] - resident[key]).abs().max() for key in learnt)
    update = max(resident[key].abs().max() for key in learnt)
    refusals = re.findall(r".*loaded as it is called.*", said)
    is_admitted = "streamed in both directions" in said and not refusals
    print(json.dumps(dict(framework=framework, admitted=is_admitted, off_by=float(gap / update), notes=refusals)))
    sys.exit(not is_admitted)


if __name__ == "__main__":
    main()
