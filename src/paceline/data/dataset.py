"""A run's data: its sources, its class map, and the settings that follow from its images."""

import contextlib
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from paceline.config.data_rules import AREAS, asks_for_other_crop
from paceline.config.options import as_text
from paceline.config.train import TrainConfig
from paceline.data.classes import unify_classes
from paceline.data.decode import DamagedImage, Picture
from paceline.data.folder import ClassFolders
from paceline.data.preprocess import Preprocessing
from paceline.data.source import Source, open_source, spread
from paceline.errors import InputError

SMALL_SIDE = 128
SURVEY = 64
# Validation after a resized crop keeps this share of the short side: 224 of 256.
CENTRE_SHARE = 0.875


@dataclass(frozen=True)
class Dataset:
    train: Source | None
    val: Source | None
    class_names: list[str]
    preprocessing: Preprocessing


def open_dataset(config: TrainConfig) -> tuple[Dataset, TrainConfig]:
    """The data, and the settings with everything filled in that depends on it."""
    train = val = None
    if config.data_train:
        train = open_source(config.data_train, config.data_train_idx)
        if config.data_val:
            val = open_source(config.data_val, config.data_val_idx)
        num_classes = config.num_classes if "num_classes" in config.given else None
        names = unify_classes([train] if val is None else [train, val], config.classes, num_classes)
        config = config.fill(num_classes=len(names), num_examples=len(train))
        sizes = _survey(train)
    else:
        names = [str(label) for label in range(config.num_classes)]
        sizes = {config.image_shape[1:]: 1}
    config = _fill_geometry(config, sizes)
    channels = config.image_shape[0]
    mean, std = (_per_channel(values, channels) for values in (config.rgb_mean, config.rgb_std))
    return Dataset(train, val, names, Preprocessing(config.image_shape, config.val_resize, mean, std)), config


def _per_channel(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    return values if len(values) == channels else (statistics.fmean(values),) * channels


def _survey(source: Source) -> dict[tuple[int, int], int]:
    """How often each (height, width) occurs in a sample of the images."""
    sizes: dict[tuple[int, int], int] = {}
    for index in spread(len(source), SURVEY):
        with contextlib.suppress(DamagedImage, OSError):
            picture = Picture(source.read(index))
            size = (picture.height, picture.width)
            sizes[size] = sizes.get(size, 0) + 1
    if not sizes:
        raise InputError(
            f"no image in a sample of {source.path} can be decoded, starting with {source.describe(0)}. "
            "Check that it holds JPEG, PNG or other common images."
        )
    return sizes


def _fill_geometry(config: TrainConfig, sizes: dict[tuple[int, int], int]) -> TrainConfig:
    small_files = max(map(max, sizes)) <= SMALL_SIDE
    if small_files and len(sizes) == 1:
        config = config.fill(image_shape=(3, *next(iter(sizes))))
    side = min(config.image_shape[1:])
    typical = statistics.median_low(min(size) for size, count in sizes.items() for _ in range(count))

    if config.use_imagenet_data_augmentation:
        config = config.fill(brightness=0.4, contrast=0.4, saturation=0.4, pca_noise=0.1)
    wants_resized = config.use_imagenet_data_augmentation or bool(config.given & set(AREAS))
    small = small_files and max(config.image_shape[1:]) <= SMALL_SIDE
    config = config.fill(random_resized_crop=(wants_resized or not small) and not asks_for_other_crop(config))

    if config.random_resized_crop:
        if "max_random_aspect_ratio" not in config.given:
            config = config.fill(min_random_aspect_ratio=3 / 4, max_random_aspect_ratio=4 / 3)
        return _fill_val_resize(config, side / CENTRE_SHARE)
    if small and config.max_crop_size == -1:
        config = config.fill(random_crop=True)
        # A window at the files' own scale must show most of the picture, as 28 px of CIFAR's 32 do.
        if config.random_crop and (len(sizes) > 1 or not side <= typical <= round(side / CENTRE_SHARE)):
            config = config.fill(resize=side)
        config = config.fill(pad_size=4 if config.random_crop else 0)
    if not asks_for_other_crop(config):
        return _fill_val_resize(config, config.resize or side)
    # Training sees the images at about their own scale, so validation must too.
    seen = (config.resize or typical) * (config.min_random_scale + config.max_random_scale) / 2
    if config.max_crop_size > 0:
        seen *= side / ((config.min_crop_size + config.max_crop_size) / 2)
    return _fill_val_resize(config, seen)


def _fill_val_resize(config: TrainConfig, short_side: float) -> TrainConfig:
    side = min(config.image_shape[1:])
    config = config.fill(val_resize=max(side, round(short_side)))
    if config.val_resize < side:
        raise InputError(
            f"--val-resize ({config.val_resize}) must be at least the input's short side, {side}."
        )
    return config


def describe(config: TrainConfig, data: Dataset) -> Iterator[str]:
    """The banner's lines on the data."""
    if config.benchmark or not data.train:
        images = "one random batch, repeated, and no validation"
    else:
        images = f"{len(data.train):,} training images, " + (f"{len(data.val):,}" if data.val else "none")
        images += " for validation"
        if config.num_examples != len(data.train):
            images += f", {config.num_examples:,} per epoch"
    yield f"Data: {images}; {config.num_classes:,} classes; input {as_text(config.image_shape)}"
    for source in (data.train, data.val):
        if isinstance(source, ClassFolders) and source.ignored:
            yield f"Ignored files in {source.path}: {source.ignored_text()}"
