"""A run's data: its sources, its class map, and the settings that follow from its images."""

import contextlib
import dataclasses
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from paceline.config.data_rules import AREAS, asks_for_other_crop
from paceline.config.fast import held_out_share
from paceline.config.options import as_text
from paceline.config.train import TrainConfig
from paceline.data.builtin import BUILTINS, open_builtin
from paceline.data.cache import Size, raw_bytes, shrunk_size
from paceline.data.classes import unify_classes
from paceline.data.decode import DamagedImage
from paceline.data.formats import open_source
from paceline.data.order import held_out
from paceline.data.paths import anchored
from paceline.data.preprocess import Preprocessing, per_channel
from paceline.data.room import GIB
from paceline.data.source import Source, Subset, counts_text, spread
from paceline.errors import InputError

SMALL_SIDE = 128
SURVEY = 64
# Validation after a resized crop keeps this share of the short side: 224 of 256.
CENTRE_SHARE = 0.875
# The choice changes the pixels, so it follows from the data and never from a host's memory.
MAX_RAW_COPIES = 8 * GIB
_LISTS = ("data_train", "data_train_idx", "data_val", "data_val_idx")


@dataclass(frozen=True)
class Dataset:
    train: Source | None
    val: Source | None
    class_names: list[str]
    preprocessing: Preprocessing
    # The (height, width) of a sample of the training images, and whether all of those are JPEG.
    sizes: list[Size] = field(default_factory=list)
    all_jpeg: bool = False
    # Further lines for the banner.
    notes: list[str] = field(default_factory=list)


def open_dataset(config: TrainConfig) -> tuple[Dataset, TrainConfig]:
    """The data, and the settings with everything filled in that depends on it."""
    return fit_input(*open_images(config))


def open_images(config: TrainConfig) -> tuple[Dataset, TrainConfig]:
    """The data, and the settings with its counts filled in. `fit_input` comes next."""
    train: Source | None = None
    val, notes, all_jpeg = None, [], False
    if config.data_train or config.dataset:
        train, val = open_sources(config)
        sources = [train] if val is None else [train, val]
        names = unify_classes(
            sources, config.classes, config.num_classes if "num_classes" in config.given else None
        )
        notes = [f"Ignored files in {s.path}: {counts_text(s.ignored)}" for s in sources if s.ignored]
        if config.recipe == "fast" and val is None and not config.benchmark:
            config = config.decide(val_split=held_out_share(len(train)))
        if config.val_split:
            train, val = _split(train, config)
            notes += _one_sided_classes(train, val, names)
        lists: dict = {name: anchored(getattr(config, name)) for name in _LISTS}
        config = dataclasses.replace(config, **lists).fill(num_classes=len(names), num_examples=len(train))
        sizes, all_jpeg = _survey(train)
    else:
        names = [str(label) for label in range(config.num_classes)]
        sizes = [config.image_shape[1:]]
    return Dataset(train, val, names, _preprocessing(config), sizes, all_jpeg, notes), config


def fit_input(data: Dataset, config: TrainConfig) -> tuple[Dataset, TrainConfig]:
    """Both, with the input's shape, the crops and the preprocessing filled in to suit the images."""
    config = _fill_geometry(config, data.sizes)
    if config.dataset:
        config = _fill_for_builtin(config)
    if config.cache_size and data.train:
        config = _fill_cache_format(config, data.sizes, len(data.train))
    if config.start_size >= (side := min(config.image_shape[1:])):
        raise InputError(f"--start-size ({config.start_size}) must be under the input's short side, {side}.")
    return dataclasses.replace(data, preprocessing=_preprocessing(config)), config


def _preprocessing(config: TrainConfig) -> Preprocessing:
    mean, std = (per_channel(values, config.image_shape[0]) for values in (config.rgb_mean, config.rgb_std))
    return Preprocessing(config.image_shape, config.val_resize, mean, std, mirrored=config.mirror_eval)


def open_sources(config: TrainConfig) -> tuple[Source, Source | None]:
    val = None
    if config.dataset:
        train, val = open_builtin(config.dataset, config.data_dir)
    else:
        train = open_source(config.data_train, config.data_train_idx, config.train_labels)
    if config.data_val:
        val = open_source(config.data_val, config.data_val_idx, config.val_labels)
    return train, val


def _split(whole: Source, config: TrainConfig) -> tuple[Source, Source]:
    held = held_out(config.seed, whole.keys(), config.val_split)
    if held.all() or not held.any():
        raise InputError(
            f"--val-split {config.val_split:g} holds out {held.sum():,} of the {len(whole):,} images in {whole.path}. "
            "Choose another share, or add images."
        )
    return Subset(whole, np.flatnonzero(~held)), Subset(whole, np.flatnonzero(held))


def _one_sided_classes(train: Source, val: Source, names: list[str]) -> Iterator[str]:
    for role, own, other in (("training", train, val), ("validation", val, train)):
        if missing := [names[label] for label in np.setdiff1d(other.labels, own.labels)]:
            more = f" and {len(missing) - 5:,} more classes" if len(missing) > 5 else ""
            yield f"The split leaves no {role} image for {', '.join(missing[:5])}{more}"


def _survey(source: Source) -> tuple[list[Size], bool]:
    sizes, all_jpeg = [], True
    for index in spread(len(source), SURVEY):
        with contextlib.suppress(DamagedImage, OSError):
            picture = source.picture(index)
            sizes.append((picture.height, picture.width))
            all_jpeg &= picture.scales
    if not sizes:
        raise InputError(
            f"no image in a sample of {source.path} can be decoded, starting with {source.describe(0)}. "
            "Check that it holds JPEG, PNG or other common images."
        )
    return sizes, all_jpeg


def _fill_for_builtin(config: TrainConfig) -> TrainConfig:
    defaults = BUILTINS[config.dataset].defaults
    if len(defaults["rgb_mean"]) == 1:
        # These grey sets are centred, and nearly fill their 28 px.
        config = config.fill(pad_size=min(config.pad_size, 2))
        if not (config.saturation or config.max_random_h or config.max_random_s):
            config = config.fill(image_shape=(1, *config.image_shape[1:]))
    return config.fill(**defaults)


def _fill_cache_format(config: TrainConfig, sizes: list[Size], count: int) -> TrainConfig:
    if config.cache_size < (side := min(config.image_shape[1:])):
        raise InputError(
            f"--cache-size ({config.cache_size}) must be at least the input's short side, {side}."
        )
    raw = raw_bytes((shrunk_size(*size, config.cache_size) for size in sizes), config.image_shape[0], count)
    return config.fill(cache_format="raw" if raw <= MAX_RAW_COPIES else "jpeg")


def are_small(sizes: list[Size]) -> bool:
    return max(map(max, sizes)) <= SMALL_SIDE


def _fill_geometry(config: TrainConfig, sample: list[Size]) -> TrainConfig:
    sizes = set(sample)
    small_files = are_small(sample)
    if small_files and len(sizes) == 1:
        config = config.fill(image_shape=(3, *next(iter(sizes))))
    side = min(config.image_shape[1:])
    typical = statistics.median_low(map(min, sample))
    typical = min(typical, config.cache_size or typical)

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
    yield from data.notes
