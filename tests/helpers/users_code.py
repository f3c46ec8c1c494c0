"""Losses as users write them, which do more than look at the logits."""

import torch
from transformers import Trainer


def trainer_with(loss):
    """A Trainer class with this compute_loss."""
    return type("Own", (Trainer,), {"compute_loss": loss})


def _as_loss(compute):
    """Turn `compute(trainer, model, inputs, output)`, which may call `output()`, into a compute_loss."""

    def compute_loss(trainer, model, inputs, return_outputs=False, **_):
        outputs = []
        loss = compute(trainer, model, inputs, lambda **more: outputs.append(model(**inputs, **more)) or outputs[-1])
        return (loss, outputs[0]) if return_outputs else loss

    return compute_loss


def _editing_in_place(_trainer, _model, inputs, output):
    inputs["input_ids"].masked_fill_(inputs["input_ids"] % 3 == 1, 4)
    return output().loss


def _setting_a_tensor(_trainer, model, inputs, output):
    for module in model.modules():
        if hasattr(module, "variance_epsilon"):
            module.variance_epsilon = 0.01 * (inputs["input_ids"][0, -1] % 2) + 1e-6
    return output().loss


def _taking_gradients_late(trainer, model, _inputs, output):
    loss = output().loss
    if trainer.state.global_step < 1 or not model.training:
        return loss
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(loss, weights, retain_graph=True, allow_unused=True)
    return loss / (1 + sum(gradient.norm() for gradient in gradients if gradient is not None))


def _reading_hidden_states(_trainer, _model, _inputs, output):
    outputs = output(output_hidden_states=True)
    return outputs.loss + outputs.hidden_states[2].float().square().mean()


def _calling_twice(_trainer, _model, _inputs, output):
    return output().loss * output().loss


LOSSES = {
    "edits its batch": _as_loss(_editing_in_place),
    "sets a tensor on the layers": _as_loss(_setting_a_tensor),
    "takes gradients after a warm-up": _as_loss(_taking_gradients_late),
    "reads hidden states": _as_loss(_reading_hidden_states),
    "calls twice": _as_loss(_calling_twice),
}


def loss_of_logits(output, labels, **_):
    return torch.nn.functional.cross_entropy(output.logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


class WithLossFunction(Trainer):
    """Its loss sees only the logits and the labels, and keeps a count of its own."""

    def __init__(self, *args, **kwargs):
        seen = []

        def counting(output, labels, **_):
            seen.append(len(labels))
            return loss_of_logits(output, labels) * (1 + len(seen) % 2)

        super().__init__(*args, compute_loss_func=counting, **kwargs)
