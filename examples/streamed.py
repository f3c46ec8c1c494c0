"""The same fine-tune without and with streamed weights.    python examples/streamed.py [MODEL]"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from hf_freeze import FreezeTopN
from sample_data import MODEL, documentation

name = sys.argv[1] if len(sys.argv) > 1 else MODEL
data, losses = documentation(AutoTokenizer.from_pretrained(name)), {}
for streams in (False, True):
    args = TrainingArguments("out/streamed", num_train_epochs=1, per_device_train_batch_size=1, report_to=[])
    model = AutoModelForCausalLM.from_pretrained(name, dtype="auto")  # with no device map
    freeze = FreezeTopN(-2, stream_weights=streams, trainable_dtype="float32")
    trainer = Trainer(model, args, train_dataset=data, callbacks=[freeze])
    losses[streams] = trainer.train().training_loss
trainer.save_model()
print(f"training loss: {losses[False]} without streaming, {losses[True]} with it")
