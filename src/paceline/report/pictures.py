"""The images behind a run's worst mistakes, read again from its validation set."""

import base64
import contextlib
import io
import json
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors import SafetensorError, safe_open

from paceline.config.load import read_file
from paceline.config.train import TrainConfig
from paceline.data.dataset import open_dataset
from paceline.data.decode import DamagedImage
from paceline.data.source import Source, fingerprint
from paceline.errors import InputError
from paceline.report.history import History, Validation
from paceline.report.markup import Markup, card, note, shorten, tag
from paceline.report.private import without_paths
from paceline.report.runfolder import MALFORMED

SIDE = 192


def mistakes_card(run: History) -> Markup:
    """Raises InputError unless the data is still what the run validated on."""
    if not (validation := run.validation):
        raise InputError("it has no record of its mistakes. A run folder has one once the run has validated.")
    if not validation.confusions.worst:
        return card("Worst mistakes", note("The model made none."), wide=True)
    settings = read_file(str(run.path / "config.toml"))
    try:
        source = open_dataset(TrainConfig(given=frozenset(settings), **settings))[0].val
    except InputError as error:
        raise InputError(f"the data has moved or changed since the run: {error}") from None
    recorded = _recorded_fingerprint(run.path)
    if not source or not (recorded == fingerprint(source) if recorded else _labels_agree(source, validation)):
        raise InputError(
            "the validation images have changed since the run. Restore them to see its mistakes."
        )
    names, figures = validation.class_names, []
    for mistake in validation.confusions.worst:
        label, predicted = (shorten(names[n], 60) for n in (mistake.label, mistake.predicted))
        caption = tag("figcaption", label, tag("span", f"taken for {predicted}, {mistake.probability:.0%}"))
        picture = tag("img", src=_thumbnail(source, mistake.image), alt=label)
        figures.append(tag("figure", picture, caption, title=without_paths(source.describe(mistake.image))))
    doubt = "" if recorded else " Without a checkpoint, only the labels could be checked against the run's."
    return card(
        "Worst mistakes",
        tag("div", figures, class_="pictures"),
        note(f"The wrong answers of which the model was surest.{doubt}"),
        wide=True,
    )


def _recorded_fingerprint(folder: Path) -> str:
    """Only checkpoints hold it, and they stay behind when a run is copied home from another host."""
    for path in folder.glob("checkpoints/step-*.safetensors"):
        with contextlib.suppress(OSError, SafetensorError, *MALFORMED), safe_open(path, "numpy") as file:
            return json.loads(file.metadata()["progress"])["data"]["the validation set"]
    return ""


def _labels_agree(source: Source, validation: Validation) -> bool:
    counts = np.zeros(len(validation.class_names), int)
    for (label, _), count in validation.confusions.pairs.items():
        counts[label] += count
    return np.array_equal(counts, np.bincount(source.labels, minlength=len(counts))) and all(
        mistake.image < len(source) and source.labels[mistake.image] == mistake.label
        for mistake in validation.confusions.worst
    )


def _thumbnail(source: Source, index: int) -> Markup:
    """Encoded anew, which also drops the place and the time that a camera wrote into the file."""
    try:
        picture = source.picture(index)
        scale = min(1, SIDE / max(picture.height, picture.width))
        pixels = picture.resized(
            max(1, round(picture.height * scale)), max(1, round(picture.width * scale)), 3
        )
    except (OSError, IndexError, DamagedImage):
        raise InputError("a validation image can no longer be read. 'paceline check' will name it.") from None
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=85 if scale < 1 else 95)
    return Markup(f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}")
