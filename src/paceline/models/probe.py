"""A trial forward pass, so that a network that doesn't fit the data fails before training starts."""

import torch
from torch import Tensor, nn

from paceline.errors import InputError
from paceline.models.spec import Spec


def describe(error: Exception) -> str:
    """Someone else's exception, as one line of a message."""
    first_line = str(error).strip().partition("\n")[0].rstrip(".")
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def probe(name: str, net: nn.Module, spec: Spec, *, training: bool, advice: str) -> None:
    """Raise InputError unless `net` gives logits. Its buffers and modes and torch's generator are kept."""
    # Batch norm can't train on a single value per channel.
    count = 2 if training else 1
    images = torch.zeros(count, *spec.image_shape)
    mode = "training" if training else "evaluation"
    try:
        output = _forward_without_trace(net, images, training)
    except Exception as error:
        raise InputError(
            f"--network {name} fails in {mode} mode on {spec.shape_flag} ({describe(error)}). {advice}"
        ) from error

    expected = (count, spec.num_classes)
    found = tuple(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
    if found != expected:
        raise InputError(
            f"--network {name} returns {found} in {mode} mode for a batch of {count} and "
            f"{spec.num_classes} classes. Use a network that returns one tensor of logits, {expected}."
        )


@torch.no_grad()
def _forward_without_trace(net: nn.Module, images: Tensor, training: bool) -> object:
    modes = [(module, module.training) for module in net.modules()]
    buffers = {name: buffer.clone() for name, buffer in net.named_buffers()} if training else {}
    with torch.random.fork_rng(devices=[]):
        output = net.train(training)(images)
    for name, buffer in net.named_buffers():
        if name in buffers:
            buffer.copy_(buffers[name])
    for module, was_training in modes:
        module.training = was_training
    return output
