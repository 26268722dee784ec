"""Which of the data and augmentation options go together."""

from paceline.config.data import AugmentOptions
from paceline.config.options import Moot, flag
from paceline.config.train import TrainConfig
from paceline.errors import InputError

OTHER_CROPS = ("random_crop", "min_crop_size", "max_crop_size", "min_random_scale", "max_random_scale")
AREAS = ("min_random_area", "max_random_area")
BUILTIN_DEFAULTS = ("rgb_mean", "rgb_std", "pad_size", "fill_value", "random_mirror")


def asks_for_other_crop(config: AugmentOptions) -> bool:
    return any(getattr(config, name) != getattr(AugmentOptions, name) for name in OTHER_CROPS)


DATA_FOLLOWS = {
    "data_train": ("data_train_idx", "train_labels", "num_examples", "num_classes", "cache_format"),
    "train_labels": ("num_examples", "num_classes"),
    "data_val": ("data_val_idx", "val_labels"),
    "dataset": ("num_examples", "num_classes", "image_shape", "resize", "val_resize", *BUILTIN_DEFAULTS),
    "val_split": ("num_examples",),
    "cache_size": ("cache_format",),
    "image_shape": ("resize", "val_resize", "start_size"),
    "random_resized_crop": ("min_random_aspect_ratio", "max_random_aspect_ratio", "val_resize", *OTHER_CROPS),
}
DATA_MOOT = (
    Moot(("dataset",), ("data_train",), lambda c: bool(c.data_train), "beside --data-train"),
    Moot(("data_dir",), ("dataset", "data_train"), lambda c: not c.dataset, "without --dataset"),
    Moot(("val_split",), ("data_val",), lambda c: bool(c.data_val), "beside --data-val"),
    Moot(
        ("cache", "cache_dir", "cache_size", "cache_format"),
        ("benchmark",),
        lambda c: c.benchmark,
        "with --benchmark, which reads no images",
    ),
    Moot(("cache_format",), ("cache_size",), lambda c: not c.cache_size, "without --cache-size"),
    Moot(("cache_dir",), ("cache",), lambda c: c.cache in ("off", "ram"), "unless --cache is auto or disk"),
    Moot(
        ("data_train_idx", "train_labels"),
        ("data_train",),
        lambda c: not c.data_train,
        "without --data-train",
    ),
    Moot(("data_val_idx", "val_labels"), ("data_val",), lambda c: not c.data_val, "without --data-val"),
    Moot(("alternate_mirror",), ("random_mirror",), lambda c: not c.random_mirror, "with --random-mirror 0"),
    Moot(("randaugment_ops",), ("randaugment",), lambda c: not c.randaugment, "without --randaugment"),
    Moot(
        AREAS,
        ("random_resized_crop", *OTHER_CROPS),
        lambda c: not c.random_resized_crop and ("random_resized_crop" in c.given or asks_for_other_crop(c)),
        "without the random resized crop",
    ),
)


def check_data(config: TrainConfig) -> None:
    if not (config.data_train or config.dataset) and (
        config.test_io or config.val_split or not config.benchmark
    ):
        raise InputError(
            "give --data-train: a .rec file, or a folder with a subfolder per class. "
            "To try Paceline without data, run 'paceline demo'."
        )
    if config.test_io and config.benchmark:
        raise InputError("--test-io times reading and --benchmark times training; choose one.")
    if config.random_resized_crop and asks_for_other_crop(config):
        raise InputError(
            f"--random-resized-crop excludes {', '.join(map(flag, OTHER_CROPS))}; choose one way to crop."
        )
    for name in ("random_scale", "random_area", "crop_size", "random_aspect_ratio"):
        low, high = getattr(config, f"min_{name}"), getattr(config, f"max_{name}")
        if low is not None and low > high:
            raise InputError(f"{flag('min_' + name)} ({low}) must not exceed {flag('max_' + name)} ({high}).")
    if config.max_crop_size != -1 and config.min_crop_size < 1:
        raise InputError("--max-crop-size needs a --min-crop-size of 1 or more.")
    if config.min_random_aspect_ratio is None and config.max_random_aspect_ratio >= 1:
        raise InputError(
            "on its own, --max-random-aspect-ratio X means 1-X to 1+X, so it must be under 1. "
            "For another range, add --min-random-aspect-ratio."
        )
    if config.image_shape[0] == 1 and (config.saturation or config.max_random_h or config.max_random_s):
        raise InputError(
            "--saturation, --max-random-h and --max-random-s need an --image-shape of 3 channels."
        )
