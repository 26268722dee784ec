"""`paceline predict`: from files and folders to each image's likeliest classes."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from paceline.config.predict import PredictConfig
from paceline.config.train import ProcessOptions
from paceline.data.decode import BasePicture, DamagedImage, reason_for
from paceline.data.folder import IMAGE_EXTENSIONS, Files, extension, list_files
from paceline.data.order import BatchPlan
from paceline.errors import InputError
from paceline.kv.group import Group
from paceline.kv.placement import read_placement
from paceline.models.opening import open_model
from paceline.train import hardware
from paceline.train.scoring import logits_of
from paceline.use.labels import Prediction
from paceline.use.runner import Runner, is_little_work
from paceline.use.text import printable


class Unreadable(NamedTuple):
    path: str
    reason: str

    def __str__(self) -> str:
        return printable(f"can't label {self.path}: {self.reason}")


class _Unlabelled(Files):
    def __init__(self, paths: list[str]) -> None:
        # Given no files, it doesn't refuse them all because one needs an extra.
        super().__init__("", [], np.zeros(len(paths), np.int32), None, Counter())
        self._files = paths

    def picture(self, index: int) -> BasePicture:
        try:
            return super().picture(index)
        except InputError as error:
            raise DamagedImage(str(error)) from None


def predict(config: PredictConfig) -> Iterator[Prediction | Unreadable]:
    """Results in the order of the paths, a batch at a time."""
    paths, unreadable = _find_images(config.paths)
    yield from unreadable
    if not paths:
        return
    net, card = open_model(config.model, **config.overrides)
    rules, source, place = card.preprocessing, _Unlabelled(paths), read_placement({})
    gpus = () if config.gpus is None and is_little_work(len(paths), rules) else config.gpus
    runner = Runner(net, rules, hardware.choose_device(ProcessOptions(gpus=gpus), place), config, len(paths))
    loader = runner.loader(source, hardware.share_cores(Group.alone(), place))
    for batch in loader.load(BatchPlan((runner.batch_size,), 0).validation(len(paths))):
        results: dict[int, Prediction | Unreadable] = {
            index: Unreadable(paths[index], reason) for index, reason in loader.damaged.items()
        }
        loader.damaged.clear()
        if len(batch.indexes):
            logits = logits_of(runner, runner.feed.normalise(batch)[0], rules.mirrored)
            if not logits.isfinite().all():
                raise InputError(
                    f"{config.model} gives outputs that are not finite. If its training diverged, use an earlier "
                    "checkpoint; otherwise try --dtype float32."
                )
            # A stable sort gives ties to the lower class, as `eval` does.
            order = logits.argsort(dim=1, descending=True, stable=True)[:, : config.top_k]
            rows = zip(
                batch.indexes.tolist(),
                order.tolist(),
                logits.softmax(1).gather(1, order).tolist(),
                strict=True,
            )
            for index, labels, probabilities in rows:
                results[index] = Prediction(
                    paths[index], [card.class_names[n] for n in labels], probabilities
                )
        yield from (results[index] for index in sorted(results))


def _find_images(given: Sequence[str]) -> tuple[list[str], list[Unreadable]]:
    """A file that is named is tried whatever its name ends in. In folders, only images' extensions count."""
    paths, unreadable = [], []
    for path in given:
        try:
            if os.path.isdir(path):
                files = [file for file in list_files(path)[1] if extension(file) in IMAGE_EXTENSIONS]
                paths += [os.path.join(path, file) for file in files]
                if not files:
                    unreadable.append(Unreadable(path, "the folder holds no images"))
            else:
                os.stat(path)
                paths.append(path)
        except OSError as error:
            unreadable.append(Unreadable(error.filename or path, reason_for(error)))
    return paths, unreadable
