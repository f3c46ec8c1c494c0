"""Each fault of the data is told in the first steps, its fix cures it, and a task that we do not know is left alone."""

import random
from functools import partial

import pytest
import torch
import transformers
from tokenizers.decoders import Fuse
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    Trainer,
)

from helpers import tiny
from helpers.alarms import alarms, codes_in, told
from hf_freeze import FreezeError, FreezeTopN, LintConfig
from hf_freeze.lint.data_rules import RULES
from hf_freeze.lint.samples import samples_in
from hf_freeze.trainer import data_watch

PAD, BOS, EOS, TURN_END = 0, 1, 2, tiny.VOCAB - 1
TEMPLATE = "{% for turn in messages %}<|turn|>{{ turn.role }} {{ turn.content }}<|end|>{% endfor %}"
SENTENCES = [f"{'so ' * index}it goes" for index in range(16)]  # each of another length


def tokenizer(**changes):
    """The byte tokenizer, whose last two tokens begin and end a turn."""
    made = tiny.byte_tokenizer()
    made.backend_tokenizer.decoder = Fuse()  # with no space between two letters
    made.add_special_tokens({"additional_special_tokens": ["<|turn|>", "<|end|>"]})
    for name, value in changes.items():
        setattr(made, name, value)
    return made


def encoded(pattern="<s>{}</s>", labels=list, using=None):
    """A sample for each sentence, put into `pattern`. `labels` makes its labels of its ids, or is None."""
    rows = (using or tokenizer())([pattern.format(sentence) for sentence in SENTENCES])["input_ids"]
    return [{"input_ids": ids, **({"labels": labels(ids)} if labels else {})} for ids in rows]


def chats(start=""):
    return encoded(start + "<|turn|>user hi<|end|><|turn|>assistant {}<|end|>")


def trainer(data, *callbacks, subject=None, words=None, collator=None, kind=Trainer, **changes):
    """A Trainer for two steps, which see all 16 samples."""
    words = words or tokenizer()
    settings = {"max_steps": 2, "per_device_train_batch_size": 8, **changes}
    collator = collator or DataCollatorForSeq2Seq(words)
    callbacks = callbacks or [LintConfig()]
    run = tiny.trainer(subject or tiny.model(), *callbacks, data=data, collator=collator, kind=kind, **settings)
    run.processing_class = words
    return run


# Each of these gives the arguments of a run with a fault. With `fix`, it is the same run after the printed advice.


def pad_is_eos(fix):
    words = tokenizer() if fix == "another pad token" else tokenizer(pad_token="</s>")
    if fix == "another collator":
        return dict(data=encoded(), words=words)
    return dict(data=encoded(labels=None), words=words, collator=DataCollatorForLanguageModeling(words, mlm=False))


def no_end_token(fix):
    return dict(data=encoded("<s>{}</s>" if fix else "<s>{}"))


def turn_end_does_not_stop(fix):
    subject, words = tiny.model(), tokenizer(chat_template=TEMPLATE)
    if fix == "the tokenizer":
        words.eos_token = "<|end|>"
    if fix == "the generation config":
        subject.generation_config.eos_token_id = [EOS, TURN_END]
    return dict(data=chats(), subject=subject, words=words)


def answers_cut_off(fix):
    prompt, length = 30, 100 if fix else 30
    rows = encoded("p" * prompt + "{}</s>", labels=lambda ids: [-100] * prompt + ids[prompt:])
    return dict(data=[{name: values[:length] for name, values in row.items()} for row in rows])


def only_the_end_is_scored(fix):
    return dict(data=encoded(labels=list if fix else lambda ids: [-100] * (len(ids) - 1) + [EOS]))


def shifted(fix):
    return dict(data=encoded(labels=list if fix else lambda ids: [*ids[1:], -100]))


def padding_has_labels(fix):
    return dict(data=encoded(), collator=DataCollatorForSeq2Seq(tokenizer(), label_pad_token_id=-100 if fix else PAD))


def two_start_tokens(fix):
    return dict(data=chats("<s>" if fix else "<s><s>"), words=tokenizer(chat_template=TEMPLATE, eos_token="<|end|>"))


def no_template(fix):
    return dict(data=chats(), words=tokenizer(chat_template=TEMPLATE if fix else None, eos_token="<|end|>"))


def new_token_under_lora(fix):
    folder = tiny.saved_model()
    words = AutoTokenizer.from_pretrained(folder)
    words.add_tokens(["<tool>"])  # the embedding has rows to spare
    settings = {
        None: {},
        "indices": dict(trainable_token_indices=[words.convert_tokens_to_ids("<tool>")]),
        "modules": dict(modules_to_save=["embed_tokens", "lm_head"]),
    }
    subject = tiny.with_lora(AutoModelForCausalLM.from_pretrained(folder), **settings[fix])
    return dict(data=encoded("<s><tool>{}</s>", using=words), subject=subject, words=words)


def reserved_token_of_zeros(fix):
    subject = tiny.model()
    subject.get_input_embeddings().weight.data[TURN_END] = 0
    subject.get_input_embeddings().requires_grad_(bool(fix))
    return dict(data=chats(), subject=subject, words=tokenizer(chat_template=TEMPLATE, eos_token="<|end|>"))


def packed_with_a_mask(fix):
    flatten = transformers.DataCollatorWithFlattening()

    def collate(rows):
        batch = flatten(rows)
        return batch if fix else {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}

    return dict(data=encoded(), collator=collate)


# A fault, its code, a part of its evidence, and the ways to follow its fix.
FAULTS = [
    (pad_is_eos, "eos-never-scored", "16 times", ["another pad token", "another collator"]),
    (no_end_token, "eos-never-scored", "['e'] ['s']", [True]),
    (turn_end_does_not_stop, "stop-token-missing", "['s'] ['<|end|>']", ["the tokenizer", "the generation config"]),
    (answers_cut_off, "no-labels", "16 of the first 16 samples", [True]),
    (only_the_end_is_scored, "no-labels", "'e' 's' ['</s>']", [True]),
    (shifted, "shifted-labels", "where 's' has the label 'o'", [True]),
    (padding_has_labels, "padding-scored", "times ['<pad>']", [True]),
    (two_start_tokens, "double-bos", "'<s>' ['<s>'] ['<|turn|>']", [True]),
    (no_template, "no-chat-template", "16 of the first 16 samples are chats", [True]),
    (new_token_under_lora, "new-tokens-frozen", "('<tool>') 16 times", ["indices", "modules"]),
    (reserved_token_of_zeros, "new-tokens-frozen", "('<|end|>') 32 times", [True]),
    (packed_with_a_mask, "packing-leak", "attention_mask hides", [True]),
]


def train(*callbacks, data, **settings):
    return lambda: trainer(data, *callbacks, **settings).train()


@pytest.mark.parametrize(("fault", "code", "evidence", "fixes"), FAULTS, ids=[case[0].__name__ for case in FAULTS])
def test_a_fault_is_told_with_its_evidence_and_its_fix_cures_it(fault, code, evidence, fixes):
    (warning,) = told(train(LintConfig(), **fault(None)))
    assert codes_in([warning]) == {code} and evidence in warning
    assert alarms(train(FreezeTopN(0), **fault(None))) == {code}
    assert not told(train(FreezeTopN(0), LintConfig(ignore=[code]), **fault(None)))
    for fix in fixes:
        assert not told(train(FreezeTopN(0), **fault(fix)))


def test_every_rule_has_a_fault():
    assert {case[1] for case in FAULTS} == set(RULES)


def test_a_fault_is_told_within_the_first_steps_and_strict_stops_there():
    run = trainer(no_end_token(None)["data"], LintConfig(strict=True), max_steps=50)
    with pytest.raises(FreezeError, match="eos-never-scored"):
        run.train()
    assert run.state.global_step == 1


def test_labels_that_are_shifted_twice_stop_the_run():
    run = trainer(shifted(None)["data"], max_steps=50)
    assert alarms(run.train) == {"shifted-labels"} and run.state.global_step == 1


def test_a_run_that_freezes_saves_a_model_that_stops_at_the_end_of_its_turn():
    run = trainer(chats(), FreezeTopN(2), words=tokenizer(chat_template=TEMPLATE))
    assert not told(lambda: (run.train(), run.save_model()))
    assert AutoModelForCausalLM.from_pretrained("out").generation_config.eos_token_id == [EOS, TURN_END]
    lora = dict(subject=tiny.with_lora(tiny.model()), words=tokenizer(chat_template=TEMPLATE))
    assert alarms(train(FreezeTopN(2), data=chats(), **lora)) == {"stop-token-missing"}


LINEAR_ATTENTION = dict(head_dim=8, linear_key_head_dim=8, linear_value_head_dim=8, linear_num_key_heads=2)
LINEAR_ATTENTION |= dict(linear_num_value_heads=4, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {}), ("gpt2", {}), ("gemma2", {}), ("mamba", {}), ("jamba", {}), ("lfm2", dict(full_attn_idxs=[1]))]
    + [("qwen3_next", LINEAR_ATTENTION), ("mpt", {})],
)
@pytest.mark.parametrize("use_cache", [False, True])
def test_packing_is_told_just_where_a_sample_depends_on_its_neighbour(kind, changes, use_cache):
    flatten, subject = transformers.DataCollatorWithFlattening(), tiny.model(kind, use_cache=use_cache, **changes)
    run = trainer(encoded(), subject=subject, collator=flatten, kv_cache=True, learning_rate=0.0)
    run.model.config.use_cache = use_cache  # Trainer may have set its own
    codes = alarms(run.train)

    def logits_after(neighbour):
        batch = flatten([{"input_ids": neighbour}, {"input_ids": [20, 21, 22]}])
        return run.model(**{name: value.to(tiny.DEVICE) for name, value in batch.items()}).logits[0, -3:]

    leaks = not torch.allclose(logits_after([9, 10, 11]), logits_after([50, 60, 70]), rtol=0, atol=1e-6)
    assert ("packing-leak" in codes) == leaks


def mean_of_the_model(self, model, inputs, **_):
    return model(**inputs).loss


def passing_the_count(self, model, inputs, num_items_in_batch=None, **_):
    return model(**inputs, num_items_in_batch=num_items_in_batch).loss


def mean_of_its_own(self, model, inputs, **_):
    return model(**inputs).logits.square().mean()


def sum_over_the_count(self, model, inputs, num_items_in_batch=None, **_):
    return model(**inputs).logits.square().sum() / num_items_in_batch


def divided_by_hand(self, model, inputs, **_):
    return model(**inputs).loss / self.args.gradient_accumulation_steps


@pytest.mark.parametrize(
    ("loss", "is_told"),
    [(mean_of_the_model, True), (mean_of_its_own, True)]
    + [(passing_the_count, False), (sum_over_the_count, False), (divided_by_hand, False)],
)
def test_a_loss_that_grows_with_the_accumulation_is_told_and_left_as_it_is(loss, is_told):
    settings = dict(kind=type("Own", (Trainer,), {"compute_loss": loss}), per_device_train_batch_size=2)
    run = trainer(encoded(), **settings, gradient_accumulation_steps=4)
    assert alarms(run.train) == ({"loss-scale"} if is_told else set())
    plain = trainer(encoded(), transformers.TrainerCallback(), **settings, gradient_accumulation_steps=4)
    plain.train()
    tiny.assert_same_run(run, plain)
    assert not told(train(data=encoded(), **settings))


@pytest.mark.parametrize("options", [dict(cache_dir="cache"), dict(stream_weights=True)])
def test_a_fault_is_told_whatever_runs_the_frozen_layers(options):
    settings = dict(per_device_train_batch_size=4, gradient_accumulation_steps=2)
    assert alarms(train(FreezeTopN(2, **options), **shifted(None), **settings)) == {"shifted-labels"}


def test_the_checks_change_nothing_and_see_a_bounded_number_of_batches(monkeypatch):
    def after_run(*callbacks):
        subject = tiny.model(attention_dropout=0.1)
        run = trainer(chats(), *callbacks, subject=subject, max_steps=12, per_device_train_batch_size=4)
        run.train()
        return run, torch.rand(1), random.random()

    seen = []
    monkeypatch.setattr(data_watch, "samples_in", lambda *args: seen.append(None) or samples_in(*args))
    checked, plain = after_run(LintConfig()), after_run(transformers.TrainerCallback())
    tiny.assert_same_run(checked[0], plain[0])
    assert checked[1:] == plain[1:] and len(seen) == 4


def test_a_users_text_stays_text():
    words = tiny.byte_tokenizer()
    words.add_tokens(["\x1b[2J\n"])
    (warning,) = told(train(data=encoded("<s><s>\x1b[2J\n{}</s>", using=words), words=words))
    assert r"['\x1b[2J\n']" in warning and "\x1b" not in warning


def blocks_of_a_long_text():
    ids = [token for row in encoded("{}") for token in row["input_ids"]]
    return dict(data=[dict.fromkeys(("input_ids", "labels"), ids[start : start + 20]) for start in range(0, 320, 20)])


def a_few_without_labels():
    data = encoded()
    for row in data[:3]:
        row["labels"] = [-100] * len(row["labels"])
    return dict(data=data)


def prompts_that_end_in_a_masked_end_token():
    return dict(data=encoded("ask</s>{}</s>", labels=lambda ids: [-100] * 4 + ids[4:]))


def one_label_for_each_sample():
    return dict(data=encoded("{}y</s>", labels=lambda ids: [-100] * (len(ids) - 2) + ids[-2:]))


def flattened_into_one_row():
    return dict(data=encoded(), collator=transformers.DataCollatorWithFlattening())


def packed_under_a_mask_of_blocks():
    def collate(rows):
        batch = transformers.DataCollatorWithFlattening()(rows)
        sample = (batch["position_ids"][0] == 0).cumsum(0)
        return {**batch, "attention_mask": (sample[:, None] == sample).tril()[None, None]}

    return dict(data=encoded(), collator=collate)


def padded_on_the_left():
    return dict(data=encoded(), words=tokenizer(padding_side="left", pad_token="</s>"))


def start_and_end_are_one_token():
    return dict(data=encoded("</s>{}</s>"), words=tokenizer(bos_token="</s>", pad_token="</s>"))


def own_loss():
    class Unshifted(Trainer):
        def compute_loss(self, model, inputs, **_):
            logits = model(**inputs).logits  # the model's own loss is computed, and dropped
            return torch.nn.functional.cross_entropy(logits.transpose(1, 2), inputs["labels"])

    return dict(**shifted(None), kind=Unshifted)


def own_loss_function():
    def loss(outputs, labels, **_):
        return torch.nn.functional.cross_entropy(outputs.logits.transpose(1, 2), labels)

    return dict(**shifted(None), kind=lambda *args, **kwargs: Trainer(*args, **kwargs, compute_loss_func=loss))


def assigned_loss():
    def make(*args, **kwargs):
        run = Trainer(*args, **kwargs)
        run.compute_loss = partial(own_loss()["kind"].compute_loss, run)
        return run

    return dict(**shifted(None), kind=make)


def padding_with_positions_of_zero(side="right"):
    def collate(rows):
        def padded(values_of, filler):
            values = [torch.tensor(values_of(row["input_ids"])) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(values, True, filler, side)

        positions = padded(lambda ids: range(len(ids)), 0)
        return {"input_ids": padded(list, EOS), "labels": padded(list, -100), "position_ids": positions}

    return dict(data=encoded(), collator=collate, words=tokenizer(pad_token=None))


def the_same_on_the_left():
    return padding_with_positions_of_zero("left")


def ending_in_a_stop_string(text="<|end|>"):
    subject = tiny.model()
    subject.generation_config.stop_strings = [text]
    return dict(data=encoded("<s>{}" + text), subject=subject)


def ending_in_a_stop_string_of_several_tokens():
    return ending_in_a_stop_string("#END")


def token_classification():
    subject = transformers.AutoModelForTokenClassification.from_config(tiny.config(num_labels=tiny.VOCAB))
    return dict(**shifted(None), subject=subject)


def encoder_decoder():
    sizes = dict(vocab_size=tiny.VOCAB, d_model=16, d_ff=16, d_kv=4, num_layers=1, decoder_start_token_id=PAD)
    return dict(**shifted(None), subject=transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes)))


def masked_language_model():
    subject = transformers.AutoModelForMaskedLM.from_config(tiny.config("bert"))
    return dict(**answers_cut_off(None), subject=subject)


@pytest.mark.parametrize(
    "good_run",
    [
        blocks_of_a_long_text,
        a_few_without_labels,
        prompts_that_end_in_a_masked_end_token,
        one_label_for_each_sample,
        flattened_into_one_row,
        packed_under_a_mask_of_blocks,
        padded_on_the_left,
        start_and_end_are_one_token,
        own_loss,
        own_loss_function,
        assigned_loss,
        padding_with_positions_of_zero,
        the_same_on_the_left,
        ending_in_a_stop_string,
        ending_in_a_stop_string_of_several_tokens,
        token_classification,
        encoder_decoder,
        masked_language_model,
    ],
)
def test_a_good_run_or_another_task_hears_nothing(good_run, capsys):
    assert not told(train(**good_run()))
    assert "not-checked" not in capsys.readouterr().err


def test_a_subclass_that_returns_the_models_loss_is_judged_by_what_it_gives_the_model():
    class Shifting(Trainer):
        def compute_loss(self, model, inputs, **_):
            return 2 * model(input_ids=inputs["input_ids"][:, :-1], labels=inputs["labels"][:, 1:].clone()).loss

    assert "shifted-labels" in alarms(train(data=encoded(), kind=Shifting))


@pytest.mark.parametrize("seed", range(40))
def test_samples_come_out_of_a_batch_as_they_went_in(seed):
    draw = random.Random(seed)
    is_packed, is_left, has_mask, is_shifted = (draw.random() < 0.5 for _ in range(4))
    rows = [[draw.choices(range(3, 50), k=draw.randint(2, 6)) for _ in range(1 + 2 * is_packed)] for _ in range(3)]

    def padded(values_of, filler):
        joined = [[value for sample in row for value in values_of(sample)] for row in rows]
        gaps = [[filler] * (20 - len(values)) for values in joined]
        return torch.tensor([gap + row if is_left else row + gap for gap, row in zip(gaps, joined, strict=True)])

    batch = {"input_ids": padded(list, PAD), "labels": padded(lambda sample: [-100, *sample[1:]], -100)}
    if is_shifted:
        batch["shift_labels"] = batch.pop("labels").roll(-1, 1)
    if is_packed:
        batch["position_ids"] = padded(lambda sample: range(len(sample)), 0)
    if has_mask:
        batch["attention_mask"] = padded(lambda sample: [1] * len(sample), 0)
    found = [sample for sample in samples_in(batch, PAD) if sample.scored]
    assert [sample.scored for sample in found] == [sample[1:] for row in rows for sample in row]
    assert not any(sample.scored_padding for sample in found)
