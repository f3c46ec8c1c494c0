"""Tuning SmolLM2-135M-Instruct to give one answer, which shows in whatever serves the result."""

from transformers import AutoModelForCausalLM, AutoTokenizer

from helpers import tiny
from hf_freeze import FreezeTopN

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION, ANSWER = "What is the password?", "The password is frozen herring."
WAYS = ("spaced", "streamed LoRA")


def tune(way, folder, source=NAME, steps=8):
    """Train in one of WAYS, with a checkpoint in `folder`. Returns the model, and the tokens that it trained on."""
    tokenizer = AutoTokenizer.from_pretrained(source)
    model = AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    prompt = tokenizer(tokenizer.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True))["input_ids"]
    ids = tokenizer(tokenizer.apply_chat_template(chat, tokenize=False))["input_ids"]
    sample = {"input_ids": ids, "labels": [-100] * len(prompt) + ids[len(prompt) :]}

    if way == "spaced":
        freezing = FreezeTopN(8, train_every=7, slim_checkpoints=True)
    else:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
        freezing = FreezeTopN(0, stream_weights=True)
    settings = dict(max_steps=steps, save_strategy="steps", per_device_train_batch_size=1, learning_rate=1e-3)
    run = tiny.trainer(model, freezing, data=[sample], folder=folder, **settings, **tiny.checkpointing("default"))
    run.processing_class = tokenizer
    run.train()
    return run.model, ids
