"""A contact sheet: a row per image, first as validation sees it and then as training does in each epoch."""

import contextlib
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, PngImagePlugin

from paceline.config.train import TrainConfig
from paceline.data.augment import Augmentation
from paceline.data.cache import ShrunkCopies
from paceline.data.dataset import open_dataset
from paceline.data.loader import Loader
from paceline.data.order import epoch_order
from paceline.errors import InputError
from paceline.files import atomic

ROWS, EPOCHS = 12, 7
CELL, GAP, CAPTION = 160, 4, 18
# Marks a file as one that may be replaced.
MARK = "Paceline contact sheet"


def is_sheet(path: str) -> bool:
    with contextlib.suppress(OSError), Image.open(path, formats=("PNG", "JPEG")) as image:
        return image.info.get("comment") in (MARK, MARK.encode())
    return False


def _cell(pixels: np.ndarray) -> Image.Image:
    image = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels)
    scale = CELL / max(image.size)
    size = (max(1, round(image.width * scale)), max(1, round(image.height * scale)))
    return image.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BILINEAR)


def draw_sheet(config: TrainConfig) -> Image.Image:
    data, config = open_dataset(config)
    source, rules = data.train, data.preprocessing
    assert source
    pictures = source.picture
    if config.cache_size:
        as_jpeg = config.cache_format == "jpeg"
        pictures = ShrunkCopies(source, data.sizes, rules.image_shape[0], config.cache_size, as_jpeg).picture
    chosen = epoch_order(config.seed, 0, len(source), min(ROWS, len(source)))
    [plain] = Loader(source, rules, 1).load([chosen[np.argsort(source.labels[chosen], kind="stable")]])
    loader = Loader(
        source, rules, 1, augmentation=Augmentation(config, rules), seed=config.seed, pictures=pictures
    )
    columns = [plain, *(batch for epoch in range(EPOCHS) for batch in loader.load([plain.indexes], epoch))]

    tops = {index: GAP + row * (CAPTION + CELL + GAP) for row, index in enumerate(plain.indexes.tolist())}
    sheet = Image.new(
        "RGB", (GAP + len(columns) * (CELL + GAP), GAP + len(tops) * (CAPTION + CELL + GAP)), "white"
    )
    for column, batch in enumerate(columns):
        for index, pixels in zip(batch.indexes.tolist(), batch.images, strict=True):
            sheet.paste(_cell(pixels), (GAP + column * (CELL + GAP), tops[index] + CAPTION))
    for index, top in tops.items():
        caption = f"{data.class_names[source.labels[index]]}: {source.describe(index)}".replace("\n", " ")
        ImageDraw.Draw(sheet).text(
            (GAP, top), caption.encode(errors="replace").decode(), "black", font_size=13
        )
    return sheet


def write_sheet(config: TrainConfig, path: str) -> None:
    sheet, notes = draw_sheet(config), PngImagePlugin.PngInfo()
    notes.add_text("comment", MARK)
    try:
        with atomic(Path(path)) as partial:
            sheet.save(
                partial, "PNG" if path.lower().endswith(".png") else "JPEG", pnginfo=notes, comment=MARK
            )
    except OSError as error:
        raise InputError(f"can't write {path}: {error.strerror}.") from None
