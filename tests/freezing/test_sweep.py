"""Every causal-LM, image-text, audio and classification architecture that builds on the meta device."""

import pytest
import torch
from torch import nn

from helpers.architectures import on_meta_device
from hf_freeze import FreezeError
from hf_freeze.config.options import FreezeOptions
from hf_freeze.freezing.experts import find_expert_blocks
from hf_freeze.freezing.selection import Selector
from hf_freeze.models.meta import without_upstream_logs
from hf_freeze.models.tree import is_within, text_config
from hf_freeze.planning.tracing.allocation_log import AllocationLog

pytestmark = pytest.mark.slow
EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")


class Arrived(Exception):
    pass


def really_feeding(model, first_layer, inputs=None):
    """The weights that autograd finds behind the first layer's inputs; None if tokens alone will not do."""
    log, stand_ins, names = AllocationLog(), {}, {}
    inside = {id(module) for module in first_layer[0].modules()}
    for path, module in model.named_modules():
        if not is_within(path, first_layer[1]) or id(module) in inside:
            for key, weight in module.named_parameters(recurse=False):
                module._parameters[key] = stand_ins.setdefault(
                    weight, log.like(weight).requires_grad_(weight.requires_grad)
                )
                names.setdefault(id(stand_ins[weight]), f"{path}.{key}".lstrip("."))
            for key, buffer in module.named_buffers(recurse=False):
                module._buffers[key] = (
                    log.like(buffer) if buffer.is_floating_point() else torch.zeros_like(buffer, device="cpu")
                )

    def stop(_module, args, kwargs):
        raise Arrived(
            [tensor.grad_fn for tensor in torch.utils._pytree.tree_leaves((args, kwargs)) if torch.is_tensor(tensor)]
        )

    first_layer[0].register_forward_pre_hook(stop, with_kwargs=True)
    try:
        with without_upstream_logs(), log:
            model.eval()(**inputs(log) if inputs else {"input_ids": torch.full((1, 8), 5)})
    except Arrived as arrived:
        pending, seen = arrived.args[0], set()
    except Exception:
        return None
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return {names[id(node.variable)] for node in seen if hasattr(node, "variable")}


def faults(model):
    selector = Selector(model, FreezeOptions(1))
    stack, selection, config = selector.stack, selector.select(1), text_config(model)
    depths = [
        getattr(config, key, None)
        for key in ("decoder_layers", "num_decoder_layers", "num_hidden_layers", "num_layers")
    ]
    depths.append(
        getattr(getattr(model.get_submodule(stack.path.rpartition(".")[0]), "config", None), "num_hidden_layers", None)
    )
    if stack.depth not in depths:
        yield f"{stack.path} has {stack.depth} layers, and the config {depths}"
    if any(word in stack.path for word in ("vision", "visual", "audio")):
        yield f"{stack.path} is a tower"
    head = model.get_output_embeddings()
    if isinstance(head, nn.Linear) and not selection.tied:
        frozen = {id(selector.weights[name]) for name in selection.frozen}
        if id(head.weight) in frozen:
            yield "the head is frozen, and not reported as tied"
    routed = [name for name in selector.weights if is_within(name, stack.path) and ".experts." in name]
    if (
        routed
        and any((getattr(config, key, 0) or 0) not in (0, 1) for key in EXPERT_COUNTS)
        or "dbrx" in config.model_type
    ):
        blocks = find_expert_blocks(model, stack)
        if not all(any(is_within(name, block.path) for block in blocks) for name in routed):
            yield "experts outside any expert block"
    elif (blocks := find_expert_blocks(model, stack)) and not any(
        "moe" in b.path.lower() + config.model_type for b in blocks
    ):
        yield f"{blocks[0].path} is taken for an expert block"

    owner = stack.path.rpartition(".")[0]
    truth = really_feeding(model, (model.get_submodule(stack.layers[0][0]), stack.path))
    yield truth is not None
    if truth is not None:
        if missed := truth - set(selection.frozen):
            yield f"feeds the layers but trains: {sorted(missed)[:3]}"
        # Beside the layers, whatever is frozen and was not seen to feed them must be an input that tokens do not use.
        norms = [name for name in selector.feeding - truth if name.rpartition(".")[0].rpartition(".")[0] == owner]
        if wrong := [name for name in norms if "norm" in name or "ln_" in name]:
            yield f"frozen though it feeds nothing: {wrong[:3]}"


def test_every_architecture_works_or_lists_its_candidates():
    wrong, refused, total, traced = {}, [], 0, 0
    for name, model in on_meta_device("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT"):
        total += 1
        try:
            found = list(faults(model))
        except FreezeError as error:
            assert "layers_path" in str(error) and "layers)" in str(error)
            refused.append(name)
            continue
        traced += True in found
        if problems := [problem for problem in found if isinstance(problem, str)]:
            wrong[name] = problems
    print(f"{total} built, {traced} checked against autograd, refused: {refused}")
    assert not wrong, "\n".join(map(str, wrong.items()))
    assert total > 150 and len(refused) <= 0.02 * total and traced >= 0.8 * total


def plausible_inputs(model):
    config, name = model.config, model.main_input_name
    side = getattr(config, "image_size", None) or 224
    shapes = {
        "input_values": (1, 8000),
        "pixel_values": (
            1,
            getattr(config, "num_channels", 3),
            *(side if isinstance(side, list | tuple) else [side] * 2),
        ),
    }
    return (lambda log: {name: log.like(torch.empty(shapes[name]))}) if name in shapes else None


def test_audio_and_classification_architectures_freeze_what_feeds_them_and_report_no_false_tie():
    tasks = ("CTC", "AUDIO_CLASSIFICATION", "SPEECH_SEQ_2_SEQ", "SEQUENCE_CLASSIFICATION", "IMAGE_CLASSIFICATION")
    wrong, refused, total, traced = {}, [], 0, 0
    for name, model in on_meta_device(*tasks):
        total += 1
        try:
            selector = Selector(model, FreezeOptions(1))
        except FreezeError as error:
            assert "layers_path" in str(error)
            refused.append(name)
            continue
        selection, stack = selector.select(1), selector.stack
        aliases = [alias.rpartition(".")[0] for alias, first in selector.first_name.items() if alias != first]
        shared = aliases + [first.rpartition(".")[0] for alias, first in selector.first_name.items() if alias != first]
        if untied := set(selection.tied) - set(shared):
            wrong[name] = f"called tied: {untied}"
        truth = really_feeding(model, (model.get_submodule(stack.layers[0][0]), stack.path), plausible_inputs(model))
        traced += truth is not None
        if missed := (truth or set()) - set(selection.frozen):
            wrong[name] = f"feeds the layers but trains: {sorted(missed)[:3]}"
    print(f"{total} built, {traced} checked against autograd, refused: {refused}")
    assert not wrong, "\n".join(map(str, wrong.items()))
    assert total > 150 and len(refused) <= 0.1 * total and traced >= 0.7 * total
