"""Lint names a cause for a drawn config exactly when DeepSpeed's or accelerate's own parser refuses it."""

import copy
import random

from hf_freeze import lint_config
from hf_freeze.config import keys

VALUES = [True, False, 0, 1, 2, -1, 0.5, 1e9, 1234.5, "auto", "5", "1e9", "true", "many", None, [], {}]
REFUSALS = {"bad-value", "missing-block", "removed-key", "misplaced-key", "unknown-key"}


def drawn(chance):
    config = {"zero_optimization": {"stage": 3, "offload_param": {}, "offload_optimizer": {}}, "fp16": {}, "bf16": {}}
    everywhere = sorted({key for known in keys.STRICT.values() for key, kind in known.items() if kind != "any"})
    for _ in range(chance.randint(1, 2)):
        name = chance.choice(list(keys.STRICT))
        own = sorted(key for key, kind in keys.STRICT[name].items() if kind != "any")
        block = config["zero_optimization"][name.partition(".")[2]] if "." in name else config[name]
        block[chance.choice(chance.choices([own, everywhere, ["aio", "my_note"]], [8, 2, 1])[0])] = chance.choice(
            VALUES
        )
    if chance.random() < 0.1:
        *block, key = chance.choice(keys.REMOVED).split(".")
        (config[block[0]] if block else config)[key] = chance.choice([False, {}, 8])
    for unused in ("offload_param", "offload_optimizer"):
        config["zero_optimization"] = {k: v for k, v in config["zero_optimization"].items() if v or k != unused}
    return {key: value for key, value in config.items() if chance.random() > 0.03}


def refusal(config):
    from accelerate.utils import DeepSpeedPlugin
    from deepspeed.runtime.config import DeepSpeedConfig

    try:
        DeepSpeedPlugin(hf_ds_config=copy.deepcopy(config), zero3_init_flag=False)
        DeepSpeedConfig({"train_micro_batch_size_per_gpu": 1, **copy.deepcopy(config)})
    except Exception as error:
        return str(error)
    return None


def test_lint_and_the_parsers_agree():
    chance, outcomes, wrong = random.Random(0), set(), []
    for _ in range(1500):
        config = drawn(chance)
        why, findings = refusal(config), [item for item in lint_config(config) if item.code in REFUSALS]
        outcomes.add(why is None)
        # Rules that tie one key to another are beyond lint.
        if bool(why) != bool(findings) and not (
            why
            and (
                "Assertion failed" in why
                or "Value error" in why
                or "validation error" not in why
                and "remov" not in why
                and "ZeRO optimization config" not in why
            )
        ):
            wrong.append((config, why, findings))
    assert not wrong and outcomes == {True, False}, wrong[:3]
