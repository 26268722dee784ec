"""The options that say which images to read and how to augment them."""

from dataclasses import dataclass

from paceline.config.options import PATH, SWITCH, Kind, Settings, choice, comma_list, integer, number, option

MAX_SIDE = 8192
MAX_CLASSES = 5_000_000
MAX_EXAMPLES = 2**31 - 1
MAX_RANDAUGMENT_OPS = 4


def _image_shape(text: str) -> tuple[int, ...]:
    shape = comma_list(integer(1, MAX_SIDE), "C,H,W", [3]).parse(text)
    if shape[0] not in (1, 3):
        raise ValueError("expected C,H,W with 1 or 3 channels first, such as 3,224,224")
    return shape


@dataclass(frozen=True)
class DataOptions(Settings):
    """Data."""

    data_train: str = option(
        "",
        PATH,
        "A folder with a subfolder per class, or .rec, .tar or .parquet files: one, a comma list or a quoted pattern.",
        per_host=True,
    )
    train_labels: str = option(
        "",
        PATH,
        "A .lst, CSV or TSV file with the class of each image in the training folder.",
        per_host=True,
    )
    data_train_idx: str = option(
        "", PATH, "The training .rec file's index.", auto="the .idx beside it, if any", per_host=True
    )
    data_val: str = option("", PATH, "Validation images, scored after every epoch.", per_host=True)
    data_val_idx: str = option(
        "", PATH, "The validation .rec file's index.", auto="the .idx beside it, if any", per_host=True
    )
    val_labels: str = option("", PATH, "The label file of the validation folder.", per_host=True)
    val_split: float = option(
        0.0, number(0, 0.9), "Validate on about this share of each class, held out from the training images."
    )
    dataset: str = option(
        "",
        choice("cifar10", "cifar100", "mnist", "fashion-mnist"),
        "A well-known set, instead of --data-train.",
    )
    data_dir: str = option(
        "",
        PATH,
        "Where --dataset's files are, or are downloaded to.",
        auto="in ~/.cache/paceline",
        per_host=True,
    )
    classes: str = option("", PATH, "A text file of class names, one per line, label 0 first.", per_host=True)
    image_shape: tuple[int, int, int] = option(
        (3, 224, 224),
        Kind("C,H,W", _image_shape),
        "The network's input.",
        auto="the images' own size if they all share one of up to 128 px, else 3,224,224",
    )
    num_classes: int = option(1000, integer(2, MAX_CLASSES), "The network's outputs.", auto="from the data")
    num_examples: int = option(1281167, integer(1, MAX_EXAMPLES), "Images per epoch.", auto="all of them")
    rgb_mean: tuple[float, ...] = option(
        (123.68, 116.779, 103.939),
        comma_list(number(-255, 255), "R,G,B", [1, 3]),
        "Subtracted from pixel values of 0 to 255.",
    )
    rgb_std: tuple[float, ...] = option(
        (58.393, 57.12, 57.375), comma_list(number(1e-6), "R,G,B", [1, 3]), "Divides them after that."
    )
    data_nthreads: int = option(
        0, integer(1, 1024), "Decoding threads per worker.", auto="one per core", per_host=True
    )
    cache: str = option(
        "auto",
        choice("auto", "off", "ram", "disk"),
        "Where to keep decoded images during the run. auto keeps them if they fit. It never changes a pixel.",
        per_host=True,
    )
    cache_dir: str = option(
        "", PATH, "A folder on a fast local disk for the cache.", auto="in ~/.cache/paceline", per_host=True
    )
    cache_size: int = option(
        0, integer(0, MAX_SIDE), "Train on copies shrunk to this short side, made on first use; 0 doesn't."
    )
    cache_format: str = option(
        "raw",
        choice("raw", "jpeg"),
        "How the shrunk copies are held.",
        auto="raw if that takes up to 8 GiB, else jpeg",
    )
    test_io: bool = option(
        False, SWITCH, "Read one epoch, or --num-epochs if given, and report the speed without training."
    )
    benchmark: bool = option(False, SWITCH, "Train on one random batch, with no reading or validation.")


@dataclass(frozen=True)
class AugmentOptions(Settings):
    """Augmentation, in the order in which it is applied."""

    use_imagenet_data_augmentation: bool = option(
        False, SWITCH, "Default to a resized crop, mirroring, colour jitters of 0.4 and PCA noise of 0.1."
    )
    resize: int = option(
        0,
        integer(0, MAX_SIDE),
        "First scale a training image's short side to this; 0 doesn't.",
        auto="0, or the input's size for small images of another size",
    )
    max_random_rotate_angle: float = option(0.0, number(0, 180), "Rotate by up to this many degrees.")
    max_random_shear_ratio: float = option(0.0, number(0, 10), "Shear by up to this ratio.")
    min_random_scale: float = option(1.0, number(0.01, 16), "Scale by at least this factor.")
    max_random_scale: float = option(1.0, number(0.01, 16), "Scale by at most this factor.")
    min_random_aspect_ratio: float | None = option(
        None,
        number(0.01, 100),
        "The least width-to-height ratio of the resized crop, or else of a stretch.",
        auto="3/4 for the resized crop",
    )
    max_random_aspect_ratio: float = option(
        0.0,
        number(0, 100),
        "The greatest ratio. Without a least one, the range is 1-X to 1+X.",
        auto="4/3 for the resized crop",
    )
    pad_size: int = option(0, integer(0, MAX_SIDE), "Add a border this wide.", auto="4 for small images")
    fill_value: int = option(127, integer(0, 255), "The grey of borders and of corners left by a rotation.")
    random_resized_crop: bool = option(
        False,
        SWITCH,
        "Crop a random area and resize it to the input.",
        auto="on, except for small images or when another crop is asked for",
    )
    min_random_area: float = option(0.08, number(1e-4, 1), "The least share of the area in a resized crop.")
    max_random_area: float = option(1.0, number(1e-4, 1), "The greatest share.")
    min_crop_size: int = option(-1, integer(-1, MAX_SIDE), "Crop a square of at least this side; resize it.")
    max_crop_size: int = option(-1, integer(-1, MAX_SIDE), "The square's greatest side.")
    random_crop: bool = option(
        False, SWITCH, "Crop at a random place, not at the centre.", auto="on for small images"
    )
    random_mirror: bool = option(True, SWITCH, "Mirror half of the images.")
    alternate_mirror: bool = option(
        False, SWITCH, "Mirror each image in every other epoch, instead of drawing lots each time."
    )
    randaugment: float = option(0.0, number(0, 10), "RandAugment's magnitude, up to 10; 0 is off.")
    randaugment_ops: int = option(2, integer(1, MAX_RANDAUGMENT_OPS), "Its operations per image.")
    brightness: float = option(0.0, number(0, 1), "Scale the brightness by 1-X to 1+X.")
    contrast: float = option(0.0, number(0, 1), "Scale the contrast by 1-X to 1+X.")
    saturation: float = option(0.0, number(0, 1), "Scale the saturation by 1-X to 1+X.")
    max_random_h: int = option(0, integer(0, 180), "Shift the hue (0 to 180) by up to this.")
    max_random_s: int = option(0, integer(0, 255), "Shift the HLS saturation (0 to 255) by up to this.")
    max_random_l: int = option(0, integer(0, 255), "Shift the lightness (0 to 255) by up to this.")
    pca_noise: float = option(0.0, number(0, 10), "The standard deviation of lighting noise.")
    start_size: int = option(
        0,
        integer(0, MAX_SIDE),
        "Begin with batches shrunk to this short side, and reach the input's size for the run's last quarter.",
    )
    mixup: float = option(0.0, number(0, 100), "Blend pairs of images and labels, by Beta(X, X).")
    cutmix: float = option(
        0.0,
        number(0, 100),
        "Paste a patch of another image, by Beta(X, X). With --mixup, a batch gets either.",
    )
    mirror_eval: bool = option(
        False, SWITCH, "Validation, and the saved model, average the logits of an image and its mirror image."
    )
    val_resize: int = option(
        0,
        integer(1, 2 * MAX_SIDE),
        "Validation scales the short side to this, then crops the centre.",
        auto="8/7 of the input after a resized crop, else the scale that training sees",
    )
