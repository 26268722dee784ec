"""A model as one ONNX file or one torch.export program, checked before it is written."""

import contextlib
import dataclasses
import importlib.util
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from paceline import __version__
from paceline.config.export import SUFFIXES, ExportConfig
from paceline.config.options import as_text
from paceline.data.preprocess import Preprocessing
from paceline.errors import InputError, PacelineError
from paceline.files import atomic
from paceline.models import hub
from paceline.models.opening import open_model
from paceline.models.probe import describe
from paceline.models.saved import FORMAT_VERSION, MODEL_NAME, ModelCard
from paceline.train.scoring import Forward
from paceline.use.library import Classifier

# Tracing takes a size of 1 for a constant. The check uses other sizes than the trace.
TRACED_BATCH, CHECKED_BATCHES = 2, (1, 3, 5)
# As a share of the largest logit. Rounding alone stays far below this.
TOLERANCE = 1e-3
ONNX_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
# Protocol buffers end at 2 GiB, and the graph needs some of that.
MAX_ONNX_BYTES = 2_000_000_000

Converter = Callable[[nn.Module, Tensor, dict[str, str]], tuple[bytes, Forward]]
"""From a network, a sample batch and metadata to a file's content, and what runs that very content."""


def _trace(net: nn.Module, sample: Tensor) -> torch.export.ExportedProgram:
    program = torch.export.export(net, (sample,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for node in program.graph.nodes:
        # The file goes to other people, and a stack trace names this machine's folders.
        node.meta.pop("stack_trace", None)
    return program


def _to_torch(net: nn.Module, sample: Tensor, metadata: dict[str, str]) -> tuple[bytes, Forward]:
    program, buffer = _trace(net, sample), io.BytesIO()
    torch.export.save(program, buffer, extra_files=metadata)
    content = buffer.getvalue()
    # Loading a program may unpickle, so it is read from our own memory and never from a disk.
    return content, torch.export.load(io.BytesIO(content)).module()


def _to_onnx(net: nn.Module, sample: Tensor, metadata: dict[str, str]) -> tuple[bytes, Forward]:
    import onnxruntime

    if sum(tensor.nbytes for tensor in net.state_dict().values()) > MAX_ONNX_BYTES:
        raise InputError("the model's weights are over 2 GB, too much for one ONNX file. Use --format torch.")
    program = torch.onnx.export(
        _trace(net, sample),
        dynamic_shapes=({0: "batch"},),
        output_names=["logits"],
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()
    program.model.metadata_props.update(metadata)
    content = program.model_proto.SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    return content, lambda images: torch.from_numpy(session.run(["logits"], {"images": images.numpy()})[0])


CONVERTERS: dict[str, Converter] = {"onnx": _to_onnx, "torch": _to_torch}


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn of their own internals, and print whole graphs when they fail."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _trial_images(rules: Preprocessing, count: int) -> Tensor:
    """Patches of colour. On plain noise, a trained network gives much the same answer every time."""
    channels, height, width = rules.image_shape
    patches = 255 * torch.rand(count, channels, 6, 6, generator=torch.Generator().manual_seed(count))
    mean, std = (torch.tensor(values).view(-1, 1, 1) for values in (rules.mean, rules.std))
    return (nn.functional.interpolate(patches, (height, width)) - mean) / std


def _difference(expected: Tensor, found: Tensor) -> float:
    if not expected.isfinite().all():
        raise InputError("the model's own outputs are not finite. Export one whose training didn't diverge.")
    if found.shape != expected.shape:
        raise ValueError(f"it gives the shape {tuple(found.shape)} instead of {tuple(expected.shape)}")
    difference = float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-6))
    if not difference <= TOLERANCE:
        raise ValueError(
            f"on a batch of {len(expected)}, its logits are off by {difference:.2g} of the largest, and "
            f"{TOLERANCE} is allowed"
        )
    return difference


@torch.no_grad()
def convert(net: nn.Module, card: ModelCard, format: str) -> tuple[bytes, float]:
    """A file's content, and its greatest difference from `net` as a share of the largest logit."""
    rules = card.preprocessing
    source = Classifier(net, card).eval()
    metadata = dataclasses.replace(card, graph=None).to_metadata()
    metadata |= {"format_version": str(FORMAT_VERSION), "paceline_version": __version__}
    trials = [_trial_images(rules, count) for count in CHECKED_BATCHES]
    try:
        expected = [source(images) for images in trials]
    except Exception as error:  # A network is anyone's code.
        raise InputError(
            f"{card.network} can't take images of {as_text(rules.image_shape)} ({describe(error)}). "
            "Give the --image-shape that it was trained with."
        ) from None
    try:
        with _quietly():
            content, exported = CONVERTERS[format](source, _trial_images(rules, TRACED_BATCH), metadata)
            return content, max(map(_difference, expected, map(exported, trials)))
    except PacelineError:
        raise
    except Exception as error:  # The exporters raise many kinds, and wrap the one that says why.
        while isinstance(error.__cause__, Exception):
            error = error.__cause__
        remedy = "Try --format torch" if format == "onnx" else "Use paceline.load_model instead"
        raise PacelineError(
            f"{card.network} doesn't export as {format} with a free batch size ({describe(error)[:400]}). "
            f"Nothing was written. {remedy}."
        ) from None


def _destination(config: ExportConfig) -> Path:
    suffix, model = SUFFIXES[config.format], Path(config.model)
    if config.out:
        return Path(config.out)
    if not hub.is_path(config.model):
        return Path(model.name + suffix)
    return (model / MODEL_NAME if model.is_dir() else model).with_suffix(suffix)


def export(config: ExportConfig) -> str:
    """Write the file, and say what it holds."""
    if config.format == "onnx" and not all(map(importlib.util.find_spec, ONNX_PACKAGES)):
        raise InputError("ONNX export needs an extra: pip install 'paceline[onnx]'")
    net, card = open_model(config.model, **config.overrides)
    path = _destination(config)
    if path.is_dir() or (path.exists() and not config.overwrite):
        raise InputError(f"{path} exists. Choose another --out, or replace a file with --overwrite.")
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise InputError(f"{path.parent} is not a folder that you can write in. Choose another --out.")
    content, difference = convert(net, card, config.format)
    try:
        with atomic(path) as partial:
            partial.write_bytes(content)
    except OSError as error:
        raise PacelineError(f"can't write {path}: {error.strerror}. Choose another --out.") from None
    rules = card.preprocessing
    return (
        f"Wrote {path} ({len(content) / 1e6:.1f} MB): images (batch,{as_text(rules.image_shape)}) to logits "
        f"(batch,{len(card.class_names)}).\n"
        f"Preprocessing: resize to {rules.resize}, crop the centre, subtract {as_text(rules.mean)}, divide by "
        f"{as_text(rules.std)}.\n"
        f"Checked on batches of {as_text(CHECKED_BATCHES)}: logits differ by at most {difference:.1g} of the largest."
    )
