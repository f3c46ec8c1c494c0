"""Every rule where it fires and where it must not, and the linter under Trainer."""

import re
from pathlib import Path

import pytest
import torch
from transformers import Trainer, get_cosine_schedule_with_warmup

from helpers import tiny
from hf_freeze import FreezeError, FreezeTopN, LintConfig, lint_config
from hf_freeze.config.options import LINT_CODES
from hf_freeze.config.trainer_arguments import DEFAULTS
from hf_freeze.lint.check import RULES

CPU = {"device": "cpu"}


def zero(stage=2, extra=None, **options):
    gather = {"stage3_gather_16bit_weights_on_model_save": True} if stage == 3 else {}
    return {"zero_optimization": {"stage": stage, **gather, **options}, "gradient_clipping": "auto", **(extra or {})}


def scheduled(kind, **params):
    return zero(extra={"scheduler": {"type": kind, "params": params}})


def accelerate(kind, processes=8, **block):
    return {"distributed_type": kind, "num_processes": processes, f"{kind.lower()}_config": block}


# A code, a config and flags that bring it and nothing else, and a near miss that brings nothing.
RULE_CASES = [
    ("offload", zero(offload_optimizer=CPU), "", zero(offload_optimizer={"device": "none"}), ""),
    ("offload", zero(3, offload_param={"device": "nvme"}), "", zero(3, offload_param={}), ""),
    ("offload", zero(cpu_offload=True), "", zero(cpu_offload=False), ""),
    ("offload", zero(3, cpu_offload_param=True), "", zero(3), ""),
    (
        "offload",
        accelerate("DEEPSPEED", offload_optimizer_device="cpu"),
        "",
        accelerate("DEEPSPEED", offload_optimizer_device="none"),
        "",
    ),
    ("offload", accelerate("FSDP", fsdp_offload_params=True), "", accelerate("FSDP", fsdp_offload_params="false"), ""),
    ("offload", None, "--fsdp full_shard offload", None, "--fsdp full_shard"),
    ("constant-lr", scheduled("WarmupLR"), "", scheduled("WarmupDecayLR"), ""),
    ("constant-lr", scheduled("ConstantLR"), "", zero(), ""),
    ("constant-lr", scheduled("StepLR", gamma=1.0), "", scheduled("StepLR", gamma=0.5), ""),
    ("constant-lr", zero(), "--lr-scheduler-type constant_with_warmup", zero(), "--lr_scheduler_type=cosine"),
    (
        "scheduler-override",
        scheduled("WarmupDecayLR"),
        "--lr_scheduler_type cosine",
        scheduled("WarmupCosineLR"),
        "--lr_scheduler_type cosine",
    ),
    (
        "decay-length",
        scheduled("WarmupDecayLR", total_num_steps=100),
        "--max_steps 1000",
        scheduled("WarmupDecayLR", total_num_steps="auto"),
        "--max_steps 1000",
    ),
    (
        "decay-length",
        scheduled("CosineAnnealingLR", T_max=1e6),
        "--max_steps 1000",
        scheduled("CosineAnnealingLR", T_max=1e3),
        "--max_steps 1000",
    ),
    ("long-warmup", None, "--max_steps 100 --warmup_steps 500", None, "--max_steps 100 --warmup_steps 10"),
    (
        "long-warmup",
        scheduled("WarmupDecayLR", warmup_num_steps=500),
        "--max_steps 100",
        scheduled("WarmupDecayLR", warmup_num_steps=10),
        "--max_steps 100",
    ),
    ("inert-checkpointing", zero(extra={"activation_checkpointing": {}}), "", zero(), "--gradient_checkpointing"),
    ("inert-offload", zero(2, offload_param=CPU), "", zero(2, offload_param={"device": "none"}), ""),
    ("single-process", accelerate("FSDP", 1), "", accelerate("FSDP", 2), ""),
    ("single-process", accelerate("DEEPSPEED", 1), "", accelerate("DEEPSPEED", 1, zero_stage=0), ""),
    (
        "unloadable-save",
        {"zero_optimization": {"stage": 3}},
        "",
        {"zero_optimization": {"stage": 3, "gather_16bit_weights_on_model_save": True}},
        "",
    ),
    (
        "unloadable-save",
        accelerate("DEEPSPEED", zero_stage=3),
        "",
        accelerate("DEEPSPEED", zero_stage=3, zero3_save_16bit_model=True),
        "",
    ),
    ("unloadable-save", {"state_dict_type": "SHARDED_STATE_DICT"}, "", {"state_dict_type": "FULL_STATE_DICT"}, ""),
    ("clipping-ignored", {"zero_optimization": {"stage": 2}}, "--max_grad_norm 0.3", zero(), "--max_grad_norm 0.3"),
    (
        "conflict",
        zero(extra={"gradient_accumulation_steps": 4}),
        "--gradient_accumulation_steps 2",
        zero(extra={"gradient_accumulation_steps": 4}),
        "",
    ),
    (
        "conflict",
        zero(extra={"fp16": {"enabled": True}}),
        "--bf16",
        zero(extra={"fp16": {"enabled": "auto"}}),
        "--bf16 True",
    ),
    ("bad-value", zero("2"), "", zero(2), ""),
    ("bad-value", zero(3, stage3_prefetch_bucket_size=15099494.4), "", zero(3, stage3_prefetch_bucket_size=1e7), ""),
    ("missing-block", {"bf16": {"enabled": True}}, "", zero(0), ""),
    ("removed-key", zero(extra={"amp": {"enabled": False}}), "", zero(), ""),
    ("removed-key", zero(3, mics_shard_size=8), "", zero(3, zero_hpz_partition_size=8), ""),
    ("misplaced-key", zero(aio={}), "", zero(extra={"aio": {}}), ""),
    ("misplaced-key", zero(extra={"bf16": {"loss_scale": 0}}), "", zero(extra={"fp16": {"loss_scale": 0}}), ""),
    ("misplaced-key", zero(extra={"offload_optimizer": CPU}), "", zero(), ""),
    ("bad-value", zero(4), "", zero(3, sub_group_size=1e9), ""),
    ("unknown-key", {"zero_optimisation": {"stage": 3}}, "", zero(extra={"my_notes": 1}), ""),
    ("unknown-key", zero(ofload_optimizer=CPU), "", zero(3, max_live_parameters=1e9), ""),
]


@pytest.mark.parametrize(("code", "config", "flags", "sound_config", "sound_flags"), RULE_CASES)
def test_a_rule_fires_and_its_near_miss_does_not(code, config, flags, sound_config, sound_flags):
    findings = lint_config(*filter(None, [config]), args=flags.split())
    assert tiny.codes(findings) == {code} and all(finding.fix for finding in findings)
    assert lint_config(*filter(None, [config]), args=flags.split(), ignore=[code]) == []
    assert lint_config(*filter(None, [sound_config]), args=sound_flags.split()) == []


# A config and flags with a finding, the words of its fix, and the two after following those.
FIX_CASES = [
    (zero(offload_optimizer=CPU), "", '"none"', zero(offload_optimizer={"device": "none"}), ""),
    (scheduled("WarmupLR"), "", 'Delete the "scheduler" block and', zero(), "--lr_scheduler_type cosine"),
    (scheduled("WarmupDecayLR"), "--lr_scheduler_type cosine", "Delete the", zero(), "--lr_scheduler_type cosine"),
    (
        scheduled("WarmupDecayLR", total_num_steps=100),
        "--max_steps 1000",
        '"auto"',
        scheduled("WarmupDecayLR", total_num_steps="auto"),
        "--max_steps 1000",
    ),
    (None, "--max_steps 100 --warmup_steps 500", "about 10", None, "--max_steps 100 --warmup_steps 10"),
    (zero(extra={"activation_checkpointing": {}}), "", "--gradient_checkpointing", zero(), "--gradient_checkpointing"),
    (zero(2, offload_param=CPU), "", "Delete it", zero(2), ""),
    (accelerate("FSDP", 1), "", "drop FSDP", {"distributed_type": "NO", "num_processes": 1}, ""),
    ({"zero_optimization": {"stage": 3}}, "", "stage3_gather_16bit_weights_on_model_save to true", zero(3), ""),
    ({"state_dict_type": "SHARDED_STATE_DICT"}, "", "FULL_STATE_DICT", {"state_dict_type": "FULL_STATE_DICT"}, ""),
    ({"zero_optimization": {"stage": 2}}, "--max_grad_norm 0.3", '"gradient_clipping"', zero(), "--max_grad_norm 0.3"),
    (
        zero(extra={"gradient_accumulation_steps": 4}),
        "--gradient_accumulation_steps 2",
        '"auto"',
        zero(extra={"gradient_accumulation_steps": "auto"}),
        "--gradient_accumulation_steps 2",
    ),
    (
        zero(extra={"fp16": {"enabled": True}, "bf16": {"enabled": True}}),
        "",
        'both to "auto"',
        zero(extra={"fp16": {"enabled": "auto"}, "bf16": {"enabled": "auto"}}),
        "",
    ),
    (None, "--fp16 --bf16", "Keep one", None, "--bf16"),
    (zero(3, stage3_prefetch_bucket_size=0.5), "", "delete it", zero(3), ""),
    ({"bf16": {"enabled": True}}, "", '"stage": 0', {"bf16": {"enabled": True}, "zero_optimization": {"stage": 0}}, ""),
    (zero(extra={"amp": {}}), "", "Delete it", zero(), ""),
    (zero(aio={}), "", "Move it to the top level", zero(extra={"aio": {}}), ""),
    (zero(overlap_com=True), "", "overlap_comm", zero(overlap_comm=True), ""),
]


@pytest.mark.parametrize(("config", "flags", "words", "fixed_config", "fixed_flags"), FIX_CASES)
def test_the_printed_fix_cures_its_finding(config, flags, words, fixed_config, fixed_flags):
    assert any(words in finding.fix for finding in lint_config(*filter(None, [config]), args=flags.split()))
    assert lint_config(*filter(None, [fixed_config]), args=fixed_flags.split()) == []


@pytest.mark.parametrize(("dtype", "code"), [("bfloat16", "bf16-rounding"), ("float16", "fp16-weights")])
def test_16_bit_weights_are_only_a_note_while_the_launcher_is_unknown(dtype, code):
    def severities(*launcher, **options):
        findings = lint_config("job.yaml", *launcher, **options)
        return [finding.severity for finding in findings if finding.code == code]

    Path("job.yaml").write_text(f"model_name_or_path: a/b\ntorch_dtype: {dtype}\nlearning_rate: 5.0e-6\n")
    assert severities() == ["note"]
    assert severities(accelerate("DEEPSPEED", zero_stage=2)) == []
    assert severities({"distributed_type": "MULTI_GPU", "num_processes": 8}) in (["warning"], ["error"])


def test_the_rules_that_need_the_model():
    def codes(dtype, *configs, **arguments):
        return tiny.codes(lint_config(*configs, args=arguments, model=tiny.model().to(dtype)))

    assert codes(torch.float16) == {"fp16-weights"}
    assert not codes(torch.float16, zero()) and not codes(torch.float32, fp16=True)
    assert not lint_config(model=tiny.with_lora(tiny.model().half()))
    assert codes(torch.bfloat16, learning_rate=1e-5) == {"bf16-rounding"}
    assert not codes(torch.bfloat16, learning_rate=2e-4) and not codes(torch.bfloat16, zero(), learning_rate=1e-5)
    assert codes(torch.float32, zero(3)) == {"zero-init"}


def test_every_code_is_tested_and_documented():
    codes = {rule.__name__.replace("_", "-") for rule in RULES}
    assert codes <= set(LINT_CODES) and codes <= {case[0] for case in RULE_CASES} | {
        "fp16-weights",
        "bf16-rounding",
        "zero-init",
    }
    assert set(re.findall(r"(?m)^\| `([a-z0-9-]+)` \|", (tiny.ROOT / "docs/lint.md").read_text())) == set(LINT_CODES)


def test_the_example_configs_are_clean():
    configs = [*(tiny.ROOT / "examples").glob("*.json"), *(tiny.ROOT / "examples").glob("*.yaml")]
    assert len(configs) == 3 and lint_config(*configs, args=["--bf16", "--lr_scheduler_type", "cosine"]) == []


def test_reported_run_2_as_pasted():
    config = zero(
        3, {"fp16": {"enabled": True}, "activation_checkpointing": {"partition_activations": True}}, offload_param=CPU
    )
    Path("ds.json").write_text(repr(config))
    assert tiny.codes(lint_config("ds.json")) == {"syntax", "offload", "inert-checkpointing"}


def test_a_misspelt_flag_is_found_and_no_real_one_is_taken_for_one():
    (finding,) = lint_config(args=["--lr_schedular_type", "constant"])
    assert (finding.code, finding.fix) == ("unknown-key", "Write --lr_scheduler_type.")
    real = [f"--{name}" for name in tiny.TrainingArguments.__dataclass_fields__ if name not in DEFAULTS]
    assert lint_config(args=real) == []
    assert tiny.codes(lint_config(args=["--bf16", "--fp16"])) == {"conflict"}


@pytest.mark.parametrize(
    ("line", "refused"),
    [("mixed_precision: bf16", True), ("  zero_stage: 3", True), ("  zero3_init_flag: true", False)],
)
def test_what_accelerate_refuses_beside_a_deepspeed_file(line, refused):
    named = f"deepspeed_config:\n  deepspeed_config_file: {tiny.ROOT}/examples/zero3.json"
    Path("a.yaml").write_text(f"distributed_type: DEEPSPEED\n{named}\n{line}\n")
    assert [(finding.code, finding.line) for finding in lint_config("a.yaml")] == [("conflict", 4)] * refused


def test_in_training_a_sound_config_is_one_line_and_strict_stops(capsys):
    with tiny.warned() as warnings:
        tiny.train(tiny.model(), LintConfig(strict=True))
        tiny.train(tiny.model(), LintConfig(ignore=["constant-lr"], strict=True), lr_scheduler_type="constant")
        tiny.train(tiny.model(), FreezeTopN(0, lint=False, verify=False), lr_scheduler_type="constant")
    assert not warnings and capsys.readouterr().err.startswith("hf_freeze: config: no problems found\n" * 2)
    run = tiny.trainer(tiny.model(), LintConfig(strict=True), lr_scheduler_type="constant")
    with pytest.raises(FreezeError, match="constant-lr"):
        run.train()
    assert run.optimizer is None


SCHEDULERS = torch.optim.lr_scheduler


@pytest.mark.parametrize(
    ("make", "code"),
    [
        (lambda optimizer: SCHEDULERS.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 3)), "constant-lr"),
        (lambda optimizer: SCHEDULERS.ConstantLR(optimizer), "constant-lr"),
        (lambda optimizer: SCHEDULERS.StepLR(optimizer, 1000), "constant-lr"),
        (lambda optimizer: SCHEDULERS.LinearLR(optimizer, 1.0, 0.0, total_iters=3), "decay-length"),
        (lambda optimizer: get_cosine_schedule_with_warmup(optimizer, 1, 50), "decay-length"),
        (lambda optimizer: get_cosine_schedule_with_warmup(optimizer, 2, 12), None),
        (lambda optimizer: SCHEDULERS.OneCycleLR(optimizer, 1e-2, total_steps=13), None),
    ],
)
def test_the_users_own_scheduler_is_judged_and_not_disturbed(make, code):
    def run_with(*callbacks):
        subject = tiny.model()
        optimizer = torch.optim.AdamW(subject.parameters(), lr=1e-2)
        settings = dict(
            train_dataset=tiny.samples(), optimizers=(optimizer, make(optimizer)), callbacks=list(callbacks)
        )
        run = Trainer(subject, tiny.arguments(max_steps=12), **settings)
        run.train()
        return run

    with tiny.warned() as warnings:
        run = run_with(LintConfig())
    assert [re.search(r"\[(.*?)\]", text)[1] for text in warnings] == ([code] if code else [])
    tiny.assert_same_run(run, run_with())
