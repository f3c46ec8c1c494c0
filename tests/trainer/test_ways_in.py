"""Every way in gives the same result as a plain run frozen by hand."""

from dataclasses import dataclass

import pytest
import torch
from transformers import HfArgumentParser, Trainer, TrainingArguments

from helpers import tiny
from hf_freeze import (
    FreezeArguments,
    FreezeError,
    FreezeTopN,
    FreezeTrainingArguments,
    LintConfig,
    VerifyCheckpoints,
    freeze,
)

CHECKPOINTED = tiny.checkpointing("default")


def reference(**changes):
    return tiny.train(tiny.by_hand(tiny.model(), *tiny.llama_prefix()), **changes)


def added_later():
    run = tiny.trainer(tiny.model(), **CHECKPOINTED)
    run.add_callback(FreezeTopN(2))
    return run


def by_model_init():
    arguments = tiny.arguments(**CHECKPOINTED)
    return Trainer(
        model_init=lambda: tiny.model(), args=arguments, train_dataset=tiny.samples(), callbacks=[FreezeTopN(2)]
    )


def by_parsed_flags():
    (flags,) = HfArgumentParser(FreezeArguments).parse_args_into_dataclasses(["--freeze-top-layers", "-2"])
    return tiny.trainer(tiny.model(), *flags.callbacks(), **CHECKPOINTED)


def by_arguments(kind):
    arguments = tiny.arguments(kind=kind, freeze_top_layers=0.5, **CHECKPOINTED)
    return Trainer(tiny.model(), arguments, train_dataset=tiny.samples())


def by_function():
    subject = tiny.model()
    freeze(subject, 2)
    return tiny.trainer(subject, **CHECKPOINTED)


@dataclass
class MixedInLast(TrainingArguments, FreezeArguments):
    pass


WAYS = {
    "add_callback": added_later,
    "model_init": by_model_init,
    "FreezeArguments": by_parsed_flags,
    "FreezeTrainingArguments": lambda: by_arguments(FreezeTrainingArguments),
    "mixin": lambda: by_arguments(MixedInLast),
    "freeze": by_function,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.smoke
def test_same_result(way):
    expected = reference()
    run = WAYS[way]()
    run.train()
    tiny.assert_same_run(run, expected)
    assert len(run.optimizer.state) == len(expected.optimizer.state)


def test_a_second_train_call():
    expected, run = reference(), tiny.train(tiny.model(), FreezeTopN(2), **CHECKPOINTED)
    expected.train()
    run.train()
    tiny.assert_same_run(run, expected)


def test_an_optimizer_built_before_the_freeze_holds_no_frozen_state():
    subject = tiny.model().to(tiny.DEVICE)
    optimizer = torch.optim.AdamW(subject.named_parameters(), lr=1e-2, weight_decay=0.5)
    ids = tiny.samples(1)[0]["input_ids"][None].to(tiny.DEVICE)
    subject(ids, labels=ids).loss.backward()
    optimizer.step()
    before = tiny.weights(subject)
    settings = dict(train_dataset=tiny.samples(), optimizers=(optimizer, None), callbacks=[FreezeTopN(2)])
    Trainer(subject, tiny.arguments(), **settings).train()
    for name, weight in subject.named_parameters():
        frozen = any(prefix in name for prefix in tiny.llama_prefix())
        assert (weight not in optimizer.state, torch.equal(weight.cpu(), before[name])) == (frozen, frozen), name


def test_an_optimizer_that_a_subclass_builds_over_every_weight_trains_and_resumes():
    class Own(Trainer):
        def create_optimizer(self, *_):
            self.optimizer = self.optimizer or torch.optim.AdamW(self.model.parameters(), lr=1e-2)
            return self.optimizer

    saving = dict(kind=Own, save_strategy="steps", save_steps=2)
    expected = reference(kind=Own)
    tiny.assert_same_run(tiny.train(tiny.model(), FreezeTopN(2), **saving), expected)
    resumed = tiny.train(tiny.model(), FreezeTopN(2), resume="out/checkpoint-2", **saving)
    tiny.assert_same_weights(resumed.model, expected.model)


def test_fewer_frozen_layers_on_the_same_trainer_are_refused():
    run = tiny.train(tiny.model(), FreezeTopN(3))
    run.remove_callback(FreezeTopN)
    run.add_callback(FreezeTopN(1))
    with pytest.raises(FreezeError, match="for an earlier request"):
        run.train()


def test_passing_the_companions_as_well_doubles_nothing(capsys):
    arguments = tiny.arguments(kind=FreezeTrainingArguments, freeze_top_layers=2, lr_scheduler_type="constant")
    callbacks = [LintConfig(), *arguments.callbacks(), VerifyCheckpoints()]
    with tiny.warned() as warnings:
        Trainer(tiny.model(), arguments, train_dataset=tiny.samples(), callbacks=callbacks).train()
    assert len(warnings) == 1 and capsys.readouterr().err.count("froze layers") == 1


def test_two_different_requests_are_refused():
    with pytest.raises(FreezeError, match="two different requests"):
        tiny.trainer(tiny.model(), FreezeTopN(1), FreezeTopN(2))


def test_a_trainer_that_was_not_asked_is_untouched(capsys):
    FreezeTopN(2)
    arguments = tiny.arguments(kind=FreezeTrainingArguments, save_strategy="steps")
    run = Trainer(tiny.model(), arguments, train_dataset=tiny.samples())
    run.train()
    assert all(weight.requires_grad for weight in run.model.parameters())
    assert "hf_freeze" not in capsys.readouterr().err and not list(tiny.Path("out").rglob("hf_freeze.json"))


def test_a_trainer_is_left_as_it_was_found():
    run = tiny.trainer(tiny.model(), FreezeTopN(2))
    callbacks = list(run.callback_handler.callbacks)
    run.train()
    assert run.callback_handler.callbacks == callbacks
    assert not [name for name in vars(run) if callable(getattr(Trainer, name, None))]


def test_a_train_method_that_goes_around_us_is_an_error():
    class Own(Trainer):
        def train(self, resume_from_checkpoint=None):
            return self._inner_training_loop(2, self.args)

    with pytest.raises(FreezeError, match="could not act"):
        tiny.train(tiny.model(), FreezeTopN(2), kind=Own)


def test_counts_reach_the_logs():
    seen = []
    run = tiny.train(tiny.model(), FreezeTopN(2), tiny.on("log", lambda logs, **_: seen.append(dict(logs))))
    trainable = sum(weight.numel() for weight in run.model.parameters() if weight.requires_grad)
    assert "loss" in seen[0] and seen[0]["trainable_parameters"] == trainable
    assert seen[0]["frozen_parameters"] == run.model.num_parameters() - trainable


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--freeze_top_layers lots", "cannot be 'lots'"),
        ("--freeze_keep lm_head", "no effect without --freeze_top_layers"),
        ("--freeze_top_layers 2 --freeze_on_corrupt maybe", "'stop' or 'warn'"),
        ("--freeze_top_layers 2 --freeze_lint_ignore ofload", "Did you mean 'offload'"),
        ("--freeze_top_layers 2 --freeze_cache_size big", "cannot be read as a size"),
    ],
)
def test_a_bad_flag_is_refused_while_parsing(flags, message):
    with pytest.raises(FreezeError, match=message):
        HfArgumentParser(FreezeArguments).parse_args_into_dataclasses(flags.split())


@pytest.mark.smoke
def test_notes_start_on_a_line_of_their_own_beside_a_progress_bar(capsys):
    tiny.train(tiny.model(), FreezeTopN(2), disable_tqdm=False)
    shown = [line.rpartition("\r")[2] for line in capsys.readouterr().err.split("\n")]
    assert [line for line in shown if "[backward]" in line][0].startswith("hf_freeze: note")


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("options", "named"), [(dict(n=1), "layers 1-2 on"), (dict(n=3, keep="layers.0"), "layers 0 on")]
)
def test_a_cell_that_is_run_again_asking_for_less_is_warned_and_the_line_undoes_it(options, named, lora):
    model = tiny.with_lora(tiny.model()) if lora else tiny.model()
    tiny.trainer(model, FreezeTopN(3))
    with tiny.warned() as warnings:
        tiny.trainer(model, FreezeTopN(3)).train()
        tiny.train(model, FreezeTopN(**options))
        with tiny.warned() as first:
            tiny.train(model, FreezeTopN(**options))
        exec(first[0].partition(" call ")[2].removesuffix(" first."))
        run = tiny.train(model, FreezeTopN(**options))
    fresh = tiny.train(tiny.with_lora(tiny.model()) if lora else tiny.model(), FreezeTopN(**options))
    assert len(warnings) == 1 and named in warnings[0]
    assert run.state.log_history[0]["trainable_parameters"] == fresh.state.log_history[0]["trainable_parameters"]
