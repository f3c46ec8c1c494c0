"""`hf-freeze plan`: the answer on one screen, and the jobs that --write makes."""

import json
import shlex
import sys
from pathlib import Path

import pytest
import yaml

from helpers import card, jobs, tiny
from helpers.models import reported
from hf_freeze.cli import main
from hf_freeze.config.flags import FLAGS, take_flags
from hf_freeze.config.frameworks import FRAMEWORKS
from hf_freeze.config.frameworks.axolotl import LIGER_PLUGIN
from hf_freeze.config.job_editing import edited_yaml

# Full tuning of this takes 4.2 GiB, and its weights 0.5 GiB in 16 bits.
MEDIUM = dict(hidden_size=1024, intermediate_size=8192, num_hidden_layers=10, dtype="bfloat16")
SMALL_CARD = "--gpus 1 --gpu_memory 3GiB".split()
OWN_JOB = """\
# My run, after the example.
model_name_or_path: m   # the small one
template: "qwen"
cutoff_len: 128

### method
finetuning_type: full
deepspeed:
  zero_optimization:
    stage: 2  # enough
### train
per_device_train_batch_size: 4  # was 8 once
gradient_accumulation_steps: 3
learning_rate: 1.0e-5
save_strategy: 'no'
report_to:
- none
# the end
"""


@pytest.fixture(autouse=True)
def model():
    tiny.config(**MEDIUM).save_pretrained("m")


def figures(plan):
    return plan["peak_tensor_bytes"] + plan["overhead_bytes"], plan["trainable_parameters"], plan["step_seconds"]


def recipes_figures(recipe):
    return recipe["gpu_bytes"], recipe["trainable_parameters"], recipe["step_seconds"]


def read(path):
    return yaml.safe_load(Path(path).read_text())


def number_of(plan, name):
    return 1 + next(index for index, recipe in enumerate(plan["recipes"]) if recipe["name"].startswith(name))


def test_the_answer_comes_first_and_fits_one_screen(capsys):
    words = ["plan", "m", *SMALL_CARD, *"--seq_len 128 --max_steps 1000".split()]
    assert main(words) == 1
    short = capsys.readouterr().out.splitlines()
    assert short[0].startswith("It does not fit") and sum(1 + len(line) // 120 for line in short) <= 24
    heading = next(line for line in short if "What trains" in line)
    assert heading.split() == "What trains Batch Each GPU Host Tokens/s Time Main drawback".split()
    assert "Speeds are estimates" in str(short) and "Assumed:" not in short

    main([*words, "--verbose"])
    long = capsys.readouterr().out
    assert long.splitlines()[: len(short)] == short and "Assumed:" in long and "<- fewest that fit" in long


@pytest.mark.slow
@pytest.mark.parametrize("gpus", ["1", "4"])
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_each_written_job_and_each_recipes_flags_are_planned_again_as_that_recipe(framework, gpus):
    machine = ["--gpus", gpus, "--gpu_memory", "3GiB"]
    words = ["m", *machine, "--seq_len", "128", "--for", framework]
    recipes = jobs.plan(*words)["recipes"]
    assert {bool(recipe["whole_layers"]) for recipe in recipes} == {True, False}
    for number, recipe in enumerate(recipes, 1):
        jobs.plan(*words, "--write", f"{number}.yaml", "--recipe", number)
        for again in (jobs.plan(f"{number}.yaml", *machine), jobs.plan(*words, *shlex.split(recipe["flags"]))):
            assert again["fits"] and again["framework"] == framework and not again["not_modelled"]
            assert figures(again) == recipes_figures(recipe)
            assert not [finding for finding in again["findings"] if finding["severity"] != "note"]


@pytest.mark.parametrize(
    ("framework", "qlora", "command"),
    [
        ("trl", dict(use_peft=True, load_in_4bit=True, lora_r=16, max_length=128), "trl sft --config job.yaml"),
        (
            "llamafactory",
            dict(finetuning_type="lora", quantization_bit=4, lora_target="all"),
            "llamafactory-cli train job.yaml",
        ),
        ("axolotl", dict(adapter="qlora", load_in_4bit=True, lora_target_linear=True), "axolotl train job.yaml"),
        ("swift", dict(tuner_type="lora", quant_method="bnb", quant_bits=4, lora_rank=16), "swift sft job.yaml"),
    ],
)
def test_a_model_alone_gets_a_job_in_the_frameworks_words_with_what_was_typed(framework, qlora, command):
    typed = "--seq_len 128 --load_in_4bit --lora_r 16 --lora_target_modules all-linear --lr_scheduler_type constant"
    typed += " --save_strategy no --warmup_steps 5"
    words = ["m", "--gpus", "1", "--gpu_memory", "24GB", *typed.split(), "--for", framework, "--write", "job.yaml"]
    plan = jobs.plan(*words, "--recipe", 2)
    job = read("job.yaml")
    assert plan["command"] == f"hf-freeze run {command}" and job.items() >= qlora.items()
    assert (job["save_strategy"], job["warmup_steps"], job["learning_rate"], job["freeze_top_layers"]) == (
        "no",
        5,
        3e-4,
        0,
    )
    assert job["lr_scheduler" if framework == "axolotl" else "lr_scheduler_type"] == "constant"
    assert "gpus" not in job and ("use_peft" in job) == (framework == "trl")


def test_a_users_job_keeps_its_lines_and_its_batch_size_and_has_each_change_marked(capsys):
    Path("own.yaml").write_text(OWN_JOB, "utf-8-sig", newline="\r\n")
    plan = jobs.plan("own.yaml", *SMALL_CARD)
    assert main(["plan", "own.yaml", *SMALL_CARD, "--write", "new.yaml", "--recipe", str(number_of(plan, "LoRA"))]) == 0
    assert capsys.readouterr().out.endswith("\nhf-freeze run llamafactory-cli train new.yaml\n")

    old, new, lines = yaml.safe_load(OWN_JOB), read("new.yaml"), Path("new.yaml").read_text().splitlines()
    assert [key for key in new if key in old] == [key for key in old if key != "deepspeed"]
    assert new["per_device_train_batch_size"] * new["gradient_accumulation_steps"] == 12
    changed = {key for key in {*old, *new} if old.get(key) != new.get(key)}
    for index, line in enumerate(lines):
        key = line.partition(":")[0]
        if key in new:
            is_marked = "# hf-freeze: added" in line or lines[index - 1].startswith("# hf-freeze: was")
            assert is_marked == (key in changed), line
    for line in OWN_JOB.splitlines():
        assert line.partition(":")[0] in changed - {"deepspeed"} or any(kept.endswith(line) for kept in lines), line
    assert "not your 1e-05, which was for full tuning" in str(lines) and new["learning_rate"] == 3e-4
    assert jobs.plan("new.yaml", *SMALL_CARD)["fits"]


def test_a_users_rate_and_adapter_stay_where_the_method_does():
    keys = dict(base_model="m", adapter="lora", lora_r=4, lora_target_modules=r".*\.q_proj", learning_rate=7e-4)
    keys |= dict(gradient_checkpointing="offload", bf16="auto", optimizer="paged_adamw_32bit")
    Path("own.yaml").write_text(yaml.safe_dump(keys))
    plan = jobs.plan("own.yaml", *SMALL_CARD, "--write", "new.yaml")
    assert {(recipe["learning_rate"], recipe["learning_rate_source"]) for recipe in plan["recipes"]} == {
        (7e-4, "yours")
    }
    assert read("new.yaml") == keys | dict(freeze_top_layers=0, sequence_len=512, micro_batch_size=1, lora_alpha=8)


def test_json_stays_json_and_an_older_spelling_stays():
    keys = dict(model="m", dataset="d", max_length=128, train_type="full", per_device_train_batch_size=2)
    Path("own.json").write_text(json.dumps(keys))
    plan = jobs.plan("own.json", *SMALL_CARD)
    jobs.plan("own.json", *SMALL_CARD, "--write", "new.json", "--recipe", number_of(plan, "LoRA"))
    new = json.loads(Path("new.json").read_text())
    assert list(new)[:5] == list(keys) and new["train_type"] == "lora" and "tuner_type" not in new


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("own.yaml --write own.yaml", "own.yaml exists. Give another name, or --overwrite"),
        ("own.yaml --write new.json", "must end in .yaml or .yml"),
        ("own.yaml --write new.yaml --for axolotl", "is written for LLaMA-Factory"),
        ("own.yaml --write new.yaml --recipe 9", "no recipe 9"),
        ("own.yaml --write gone/new.yaml", "Cannot write gone/new.yaml"),
        ("twice.yaml --write new.yaml", "cannot be edited"),
    ],
)
def test_what_cannot_be_written_is_refused_and_nothing_is_lost(words, message, capsys):
    tiny.config().save_pretrained("m")
    Path("own.yaml").write_text(OWN_JOB)
    Path("twice.yaml").write_text(OWN_JOB + "template: llama3\n")
    assert main(["plan", *words.split(), *SMALL_CARD]) == 2 and message in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["m", "own.yaml", "twice.yaml"]
    assert Path("own.yaml").read_text() == OWN_JOB


def test_a_job_is_overwritten_when_asked_and_writing_it_again_changes_nothing():
    tiny.config(dtype="bfloat16").save_pretrained("m")
    Path("own.yaml").write_text(OWN_JOB)
    texts = []
    for _ in range(2):
        jobs.plan("own.yaml", *SMALL_CARD, "--write", "own.yaml", "--overwrite")
        texts.append(Path("own.yaml").read_text())
    assert OWN_JOB != texts[0] == texts[1]


def test_where_no_recipe_fits_nothing_is_written(capsys):
    assert main("plan m --seq_len 8 --gpu_memory 0.5GiB --write job.yaml".split()) == 1
    assert "nothing was written" in capsys.readouterr().out and not Path("job.yaml").exists()


@pytest.mark.skipif(not tiny.V5, reason="transformers 4 does not stack experts")
@pytest.mark.parametrize("own", ["", "--use_peft --lora_target_modules all-linear --lora_dropout 0.1"])
def test_peft_accepts_a_recipes_lora_on_a_mixture(own):
    from peft import get_peft_model
    from trl import get_peft_config
    from trl.scripts.sft import make_parser

    tiny.config("qwen3_moe").save_pretrained("moe")
    plan = jobs.plan("moe", *SMALL_CARD, "--for", "trl", *own.split(), "--write", "job.yaml")
    flags = shlex.split(plan["recipes"][number_of(plan, "LoRA") - 1]["flags"])
    _, _, loading, _ = make_parser().parse_args_into_dataclasses([*own.split(), *take_flags(flags)[1], "--use_cpu"])
    assert get_peft_model(tiny.model("qwen3_moe"), get_peft_config(loading)).get_nb_trainable_parameters()[0]


@pytest.mark.slow
@pytest.mark.card
@pytest.mark.parametrize(
    ("framework", "name"), [("trl", "LoRA"), ("trl", "QLoRA"), ("trl", "full"), ("trainer", "LoRA")]
)
def test_a_job_for_7b_on_24_gb_passes_its_parser_and_trains_only_what_it_says(framework, name):
    from trl.scripts.sft import make_parser

    words = [
        reported("qwen2.5-7b", dtype="bfloat16"),
        *"--gpus 1 --gpu_memory 24GB --seq_len 1024 --max_steps 2".split(),
    ]
    words += ["--for", framework, *jobs.data_for("qwen2.5-7b"), "--output_dir", "out"]
    number = number_of(jobs.plan(*words), name)
    plan = jobs.plan(*words, "--write", "job.yaml", "--recipe", number)
    if framework == "trl":
        Path("theirs.yaml").write_text(yaml.safe_dump({k: v for k, v in read("job.yaml").items() if k not in FLAGS}))
        make_parser().parse_args_and_config(["--config", "theirs.yaml"], fail_with_unknown_args=True)

    jobs.replace_by_stand_in("qwen2.5-7b")
    jobs.without_triton("job.yaml", framework)
    card.pass_on_to_children()
    command = plan["command"].replace("train.py", str(tiny.ROOT / "examples/from_job.py"))
    result = jobs.start(command, Path(sys.executable).parent)
    assert result.returncode == 0, result.stderr[-3000:]
    assert jobs.what_changed("out", "qwen2.5-7b") == jobs.what_should_change(plan["recipes"][number - 1])


TRL_JOB = dict(model_name_or_path="m", dataset_name="d", max_length=128)
AXOLOTL_JOB = dict(base_model="m", sequence_len=128, learning_rate=2e-5, datasets=[{"path": "d"}])


def rewritten(keys, gpus=1, memory="32GB"):
    """Write a job with these keys, and return its best recipe and the job that --write makes of it."""
    Path("own.yaml").write_text(yaml.safe_dump(keys))
    plan = jobs.plan("own.yaml", "--gpus", gpus, "--gpu_memory", memory, "--write", "new.yaml")
    return plan["recipes"][0] | {"command": plan["command"]}, read("new.yaml")


@pytest.mark.parametrize(
    ("keys", "words", "message"),
    [
        (None, "m --seq_len 128 --recipe 2", "--recipe needs --for"),
        (None, "m --seq_len 128 --for llamafactory --dataset_name d", "Its key is dataset"),
        (TRL_JOB | {"max_length": None, "packing": False}, "own.yaml", "does not say the longest sequence"),
    ],
)
def test_no_job_is_written_on_a_guess(keys, words, message, capsys):
    Path("own.yaml").write_text(yaml.safe_dump(keys))
    assert main(["plan", *words.split(), *SMALL_CARD, "--write", "new.yaml"]) == 2
    assert message in "".join(capsys.readouterr()) and not Path("new.yaml").exists()


def test_a_replaced_optimizer_and_precision_are_told_and_the_rate_follows():
    recipe, job = rewritten(TRL_JOB | dict(optim="lion_32bit", learning_rate=3e-6, fp16=True, bf16=False))
    assert recipe["caveats"][0] == "AdamW in place of your lion_32bit" and "your fp16" in str(recipe["caveats"])
    assert job["learning_rate"] == 3e-5 and "for another optimizer" in recipe["learning_rate_source"]


def test_a_launchers_file_for_ddp_stays_with_its_machines():
    Path("ddp.yaml").write_text("distributed_type: MULTI_GPU\nnum_machines: 2\nnum_processes: 16\n")
    assert rewritten(TRL_JOB | {"accelerate_config": "ddp.yaml"}, gpus=16)[1]["accelerate_config"] == "ddp.yaml"


def test_fsdps_checkpointing_does_not_turn_trainers_on():
    fsdp = dict(fsdp="full_shard auto_wrap", fsdp_config={"activation_checkpointing": True})
    _, job = rewritten(TRL_JOB | fsdp | {"gradient_checkpointing": False}, gpus=4)
    assert job.items() >= fsdp.items() and job["gradient_checkpointing"] is False


def test_a_replaced_deepspeed_config_is_told():
    deepspeed = {"zero_optimization": {"stage": 3, "offload_optimizer": {"device": "cpu"}}, "gradient_clipping": 0.3}
    recipe, _ = rewritten(TRL_JOB | {"deepspeed": deepspeed}, gpus=4)
    assert "your DeepSpeed config is replaced" in str(recipe["caveats"])


def test_a_written_job_that_conflicts_with_a_config_that_it_keeps_says_so(capsys):
    Path("ds.json").write_text(json.dumps({"zero_optimization": {"stage": 3}, "fp16": {"enabled": True}}))
    Path("own.yaml").write_text(yaml.safe_dump(TRL_JOB | dict(deepspeed="ds.json", fp16=True, bf16=False)))
    assert main("plan own.yaml --gpus 4 --gpu_memory 32GB --write new.yaml".split()) == 1
    printed = capsys.readouterr().out
    assert "planned for 4 GPUs" in printed and "conflict" in printed.partition("will not start until")[2]


def test_axolotl_keeps_its_plugins_and_gets_only_keys_that_it_takes_together():
    liger = dict(plugins=[LIGER_PLUGIN, "other.Plugin"], liger_fused_linear_cross_entropy=True)
    own = dict(batch_size=32, micro_batch_size=16, adapter="lora", lora_r=8, lora_target_linear=True)
    _, job = rewritten(AXOLOTL_JOB | liger | own)
    assert job.items() >= liger.items() and job["lora_alpha"] == 16 and "batch_size" not in job
    assert job["micro_batch_size"] * job["gradient_accumulation_steps"] == 32


@pytest.mark.parametrize(
    ("keys", "start"),
    [
        (dict(model="m", tuner_type="lora", max_length=128, beta=0.1), "swift rlhf"),
        (TRL_JOB | {"max_prompt_length": 64}, "trl dpo"),
        (TRL_JOB | dict(use_peft=True, lora_task_type="SEQ_CLS"), "trl reward"),
    ],
)
def test_the_command_starts_the_task_that_the_keys_show(keys, start):
    assert start in rewritten(keys)[0]["command"]


@pytest.mark.parametrize(
    ("typed", "keys"),
    [
        ("--for trl --bnb_4bit_use_double_quant", {"use_bnb_nested_quant": True}),
        ("--for llamafactory --attn_implementation eager", {"flash_attn": "disabled"}),
    ],
)
def test_a_typed_flag_is_written_in_the_frameworks_own_words(typed, keys):
    jobs.plan("m", *f"--gpus 1 --gpu_memory 32GB --seq_len 128 {typed} --write new.yaml".split())
    assert read("new.yaml").items() >= keys.items()


def test_comments_above_the_start_of_the_document_stay():
    assert edited_yaml("# top\n\n---\na: 1\n", {"a": 2}, {}).startswith("# top\n\n---\n")


def test_a_script_with_a_base_model_and_a_rank_is_planned_as_lora():
    words = "--base_model m --lora_r 8 --seq_len 128 --gpus 1 --gpu_memory 32GB".split()
    assert jobs.plan(*words)["trainable_parameters"] == 10 * 8 * (1024 + 1024 + 1024 + 512)  # on q_proj and v_proj
