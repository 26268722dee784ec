import numpy as np
import pytest
from helpers import FIXTURES, NO_AUGMENTATION, encode, make_folders

from paceline.config.load import from_command_line
from paceline.data.augment import Augmentation
from paceline.data.dataset import open_dataset
from paceline.data.loader import Loader


def opened(path, *flags):
    return open_dataset(from_command_line(["--data-train", str(path), *map(str, flags)]))


def views(path, *flags, threads=1, epochs=150):
    """Image 0 as training sees it in each epoch."""
    data, config = opened(path, *flags)
    loader = Loader(
        data.train, data.preprocessing, threads, augmentation=Augmentation(config, data.preprocessing)
    )
    return np.stack([next(loader.load([np.array([0])], epoch)).images[0] for epoch in range(epochs)]).astype(
        int
    )


def folder_of(root, pixels):
    for name in "ab":
        (root / name).mkdir()
        (root / name / "0.png").write_bytes(encode(pixels))
    return root


@pytest.fixture
def ruler(tmp_path):
    """Red is the row and green the column, so a pixel tells where it came from."""
    rows, columns = np.mgrid[:200, :200]
    return folder_of(tmp_path, np.dstack([rows, columns, rows * 0]).astype(np.uint8))


@pytest.fixture
def flat(tmp_path):
    return folder_of(tmp_path, np.full((16, 16, 3), (150, 100, 50), np.uint8))


def extent(images):
    return np.ptp(images[..., 0], axis=(1, 2)) + 1, np.ptp(images[..., 1], axis=(1, 2)) + 1


def test_defaults_follow_the_images(tmp_path):
    _, small = opened(make_folders(tmp_path / "small", 1, size=(32, 32)))
    assert (small.image_shape, small.num_classes, small.num_examples) == ((3, 32, 32), 3, 3)
    assert (small.pad_size, small.random_crop, small.random_mirror, small.random_resized_crop) == (4, 1, 1, 0)
    assert opened(tmp_path / "small", "--image-shape", "3,28,28")[1].val_resize == 32
    assert opened(tmp_path / "small", "--image-shape", "3,64,64")[1].resize == 64
    _, large = opened(make_folders(tmp_path / "large", 1, size=(150, 200)))
    assert (large.image_shape, large.random_resized_crop, large.val_resize) == ((3, 224, 224), True, 256)
    _, preset = opened(tmp_path / "large", "--use-imagenet-data-augmentation", 1, "--contrast", 0.1)
    assert (preset.brightness, preset.contrast, preset.pca_noise) == (0.4, 0.1, 0.1)


def test_resized_crop(ruler):
    images = views(ruler, "--image-shape", "3,100,100", "--min-random-area", 0.25, "--max-random-area", 0.5)
    rows, columns = extent(images)
    area, ratio = rows * columns / 200**2, columns / rows
    assert 0.24 < area.min() < 0.27 and 0.47 < area.max() < 0.51
    assert 0.73 < ratio.min() < 0.8 and 1.25 < ratio.max() < 1.37
    assert 50 < (images[:, 0, 0, 1] > images[:, 0, -1, 1]).sum() < 100


def test_plain_and_square_crops(ruler):
    images = views(ruler, "--image-shape", "3,190,190", "--random-crop", 1, "--random-mirror", 0)
    assert set(images[:, 0, 0, 0]) == set(images[:, 0, 0, 1]) == set(range(11))
    assert set(np.ravel(extent(images))) == {190}
    images = views(ruler, "--image-shape", "3,130,130", "--min-crop-size", 100, "--max-crop-size", 120)
    rows, columns = extent(images)
    assert (rows == columns).all() and (rows.min(), rows.max()) == (100, 120)
    assert np.abs(images[:, 65, 65, :2] - 100).max() <= 2


def test_padding(flat):
    images = views(flat, "--pad-size", 3, "--fill-value", 9)
    assert set(np.ravel(images[..., 0])) == {9, 150}
    assert (images[..., 0] == 150).sum((1, 2)).min() == 13 * 13


@pytest.mark.parametrize(
    ("flags", "measure", "low", "high"),
    [
        ("--max-random-rotate-angle 30", lambda j: np.degrees(np.arctan2(j[:, 0, 1], j[:, 0, 0])), -30, 30),
        ("--max-random-shear-ratio 0.3", lambda j: j[:, 1, 0], -0.3, 0.3),
        ("--min-random-scale 0.8 --max-random-scale 1.6", lambda j: 1 / j[:, 0, 0], 0.8, 1.6),
        ("--max-random-aspect-ratio 0.3", lambda j: j[:, 1, 1] / j[:, 0, 0], 0.7, 1.3),
    ],
)
def test_warps_span_their_ranges(ruler, flags, measure, low, high):
    images = views(
        ruler, "--image-shape", "3,140,140", "--random-crop", 1, "--random-mirror", 0, *flags.split()
    )
    down, across = (images[:, 100, 70] - images[:, 40, 70]), (images[:, 70, 100] - images[:, 70, 40])
    values = measure(np.stack([down[:, :2], across[:, :2]], axis=2) / 60)
    assert (values.min(), values.max()) == pytest.approx((low, high), abs=0.08 * (high - low))


@pytest.mark.parametrize(
    ("flag", "amount", "channel", "low", "high"),
    [
        ("--brightness", 0.4, 0, 90, 210),
        # The grey level is 109.
        ("--contrast", 0.5, 2, 21, 80),
        ("--saturation", 0.5, 2, 21, 80),
        ("--max-random-l", 20, 0, 120, 180),
        ("--max-random-s", 50, 0, 130, 170),
        ("--max-random-h", 10, 1, 67, 133),
        ("--pca-noise", 0.1, 0, 142, 158),
    ],
)
def test_colours_span_their_ranges(flat, flag, amount, channel, low, high):
    values = views(flat, *NO_AUGMENTATION, flag, amount)[..., channel]
    assert (values.min(), values.max()) == pytest.approx((low, high), abs=0.15 * (high - low))


def test_one_channel(flat):
    images = views(
        flat,
        "--image-shape",
        "1,16,16",
        "--brightness",
        0.2,
        "--contrast",
        0.2,
        "--pca-noise",
        0.1,
        "--max-random-l",
        5,
        "--max-random-rotate-angle",
        5,
    )
    assert images.shape[1:] == (16, 16, 1) and images[:, 8, 8].mean() == pytest.approx(109, abs=4)


def test_pixels_do_not_depend_on_threads_or_batches(folders):
    data, config = opened(folders, "--use-imagenet-data-augmentation", 1)
    augmentation = Augmentation(config, data.preprocessing)

    def read(threads, batches):
        loader = Loader(data.train, data.preprocessing, threads, augmentation=augmentation)
        return np.concatenate([batch.images for batch in loader.load(np.array_split(np.arange(24), batches))])

    assert np.array_equal(read(1, 7), read(3, 1))


def test_validation_resizes_then_crops_the_centre(ruler):
    data, _ = opened(ruler, "--image-shape", "3,140,140")
    [batch] = Loader(data.train, data.preprocessing, 1).load([np.array([0])])
    assert batch.images[0, [0, -1], [0, -1], :2].ravel() == pytest.approx([12, 12, 186, 186], abs=1)


def test_normalised_batch_equals_mxnets():
    import torch

    from paceline.train.feed import Feed

    expected = np.load(FIXTURES / "rec_basic/val_batch.npz")
    # These four have a short side of 32, so this resize leaves them as MXNet does.
    data, _ = opened(FIXTURES / "rec_basic/data.rec", "--image-shape", "3,28,28", "--val-resize", 32)
    feed = Feed(data.preprocessing, torch.device("cpu"), torch.channels_last)
    [(images, labels)] = feed(
        Loader(data.train, data.preprocessing, 1, feed.allocate).load([np.arange(1, 4)])
    )
    assert np.allclose(images, expected["data"][1:], atol=1e-5)
    assert labels.tolist() == expected["label"][1:].tolist()


def test_alternating_mirrors_come_in_turn(ruler):
    flags = ["--image-shape", "3,200,200", "--random-resized-crop", 0, "--alternate-mirror"]
    mirrored = [bool(view[0, 0, 1]) for view in views(ruler, *flags, epochs=6)]
    assert mirrored in ([True, False] * 3, [False, True] * 3)


@pytest.mark.parametrize("channels", [1, 3])
def test_each_of_randaugments_operations_acts(tmp_path, channels):
    pixels = np.random.default_rng(0).integers(60, 200, (16, 16, 3), np.uint8)
    flags = [folder_of(tmp_path, pixels), "--image-shape", f"{channels},16,16", *NO_AUGMENTATION]
    plain = views(*flags, epochs=1)[0]
    flags += ["--randaugment-ops", 1, "--randaugment"]
    strong, weak = views(*flags, 9, epochs=250), views(*flags, 2, epochs=250)
    # Five operations have no direction and nine have two. Saturation does nothing to grey.
    assert len(np.unique(strong, axis=0)) == 5 + 2 * (9 if channels == 3 else 8)
    assert np.abs(weak - plain).mean() < 0.8 * np.abs(strong - plain).mean()
    assert np.array_equal(strong, views(*flags, 9, epochs=250, threads=3))
