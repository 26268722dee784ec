"""One rank's training and validation batches."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from paceline.config.train import TrainConfig
from paceline.data.augment import Augmentation
from paceline.data.cache import Kept, Originals, ShrunkCopies, Views
from paceline.data.dataset import SMALL_SIDE, Dataset
from paceline.data.hostcache import MAX_AUTO_IMAGES, HostCache
from paceline.data.loader import Batch, Loader
from paceline.data.order import BatchPlan, epoch_order
from paceline.data.room import GIB, size_text
from paceline.data.source import Source
from paceline.kv.rendezvous import join
from paceline.train.feed import Feed, Tensors
from paceline.train.resident import Resident, stock_shape

MAX_RESIDENT_BYTES = 4 * GIB


def epochs_to_read(config: TrainConfig) -> int:
    return config.num_epochs if not config.test_io or "num_epochs" in config.given else 1


class Inputs:
    """Constructing one is collective, since a host's ranks share their cache. It adds to `data.notes`."""

    def __init__(self, config: TrainConfig, data: Dataset, plan: BatchPlan, feed: Feed, threads: int) -> None:
        self._config, self._data, self._threads, self.plan, self.feed = config, data, threads, plan, feed
        self.batches_per_epoch = plan.batches_in(config.num_examples)
        self.loaders: dict[str, Loader | Resident] = {}
        self._order: dict[int, np.ndarray] = {}
        if data.train and not config.benchmark:
            group = join()
            cache = HostCache(config, group.rank, group.gather)
            self.loaders["train"] = self._training_loader(data.train, cache)
            if data.val:
                self.loaders["val"] = self._validation_loader(data.val, cache)

    def _wants_cache(self, source: Source, reads_per_epoch: int) -> bool:
        config = self._config
        if config.cache != "auto":
            return config.cache != "off"
        epochs: float = epochs_to_read(config)
        if config.max_steps and not config.macrobatch_size:
            epochs = min(epochs, config.max_steps / self.batches_per_epoch)
        is_read_again = epochs * reads_per_epoch > len(source)
        return is_read_again and (
            len(source) <= MAX_AUTO_IMAGES or bool(config.cache_size or config.cache_dir)
        )

    def _fits_device(self, size: int, cache: HostCache) -> bool:
        # Other back ends may copy a strided view before they index it.
        if size > MAX_RESIDENT_BYTES or self.feed.device.type not in ("cpu", "cuda"):
            return False
        if self.feed.device.type == "cuda":
            return size <= torch.cuda.mem_get_info(self.feed.device)[0] // 8
        return cache.take_own_memory(size)

    def _training_loader(self, source: Source, cache: HostCache) -> Loader | Resident:
        config, data, rules = self._config, self._data, self._data.preprocessing
        augmentation, size = Augmentation(config, rules), data.sizes[0]
        wanted = self._wants_cache(source, config.num_examples)
        is_small = set(data.sizes) == {size} and max(size) <= SMALL_SIDE and not config.cache_size
        stock = math.prod(stock_shape(config, len(source), size))
        # Even within one epoch, cropping whole batches is quicker than cropping image by image.
        if (
            (config.cache == "ram" or (config.cache == "auto" and len(source) <= MAX_AUTO_IMAGES))
            and is_small
            and augmentation.only_shifts(*size)
            and self._fits_device(stock, cache)
        ):
            cache.provide(None)
            data.notes.append(f"Cache: training images, {size_text(stock)} on the device")
            return Resident(config, source, rules, size, self.feed, self._threads)

        kept: Kept
        if config.cache_size:
            as_jpeg = config.cache_format == "jpeg"
            kept = ShrunkCopies(source, data.sizes, rules.image_shape[0], config.cache_size, as_jpeg)
            what = f"{config.cache_format} copies of {config.cache_size} px"
        else:
            scaled = data.all_jpeg and config.random_resized_crop and not (config.resize or config.pad_size)
            kept = Originals(source, data.sizes, rules.image_shape, config.min_random_area * scaled)
            what = "decoded training images"
        where = cache.provide(kept if wanted else None, bool(config.cache_size))
        if where or config.cache_size:
            data.notes.append(f"Cache: {what}, {where or 'not kept'}")
        return Loader(
            source, rules, self._threads, self.feed.allocate, augmentation, config.seed, kept.picture
        )

    def _validation_loader(self, source: Source, cache: HostCache) -> Loader:
        rules = self._data.preprocessing
        views = Views(source, rules)
        wanted = self._wants_cache(source, len(source)) and not self._config.test_io
        if where := cache.provide(views if wanted else None):
            self._data.notes.append(f"Cache: validation images, {where}")
        if not views.store:
            return Loader(source, rules, self._threads, self.feed.allocate)
        as_kept = rules.unchanged(*rules.image_shape[1:])
        return Loader(source, as_kept, self._threads, self.feed.allocate, pictures=views.picture)

    def read(self, epoch: int, spans: Iterable[slice]) -> Iterator[Batch]:
        loader, config = self.loaders["train"], self._config
        if epoch not in self._order:
            self._order.clear()
            self._order[epoch] = epoch_order(config.seed, epoch, len(loader.source), config.num_examples)
        order = self._order[epoch]
        return loader.load((order[span].copy() for span in spans), epoch)

    def training(self, epoch: int, spans: Iterable[slice]) -> Iterator[Tensors]:
        """One batch for each span of positions in the epoch's order. Spans are drawn a few batches ahead."""
        if self._config.benchmark:
            images, labels = self.feed.synthetic(
                self.plan.device_batch_sizes[self.plan.rank], self._config.num_classes
            )
            return ((images[: span.stop - span.start], labels[: span.stop - span.start]) for span in spans)
        return self.feed(self.read(epoch, spans))

    def validation(self) -> Iterator[Batch]:
        loader = self.loaders["val"]
        return loader.load(self.plan.validation(len(loader.source)))
