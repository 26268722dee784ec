"""One rank's training and validation batches."""

from collections.abc import Iterable, Iterator

from paceline.config.train import TrainConfig
from paceline.data.augment import Augmentation
from paceline.data.dataset import Dataset
from paceline.data.loader import Batch, Loader
from paceline.data.order import BatchPlan, epoch_order
from paceline.train.feed import Feed, Tensors


class Inputs:
    def __init__(self, config: TrainConfig, data: Dataset, plan: BatchPlan, feed: Feed, threads: int) -> None:
        self._config, self.plan, self.feed = config, plan, feed
        self.batches_per_epoch = plan.batches_in(config.num_examples)
        self.loaders: dict[str, Loader] = {}
        rules = data.preprocessing
        if data.train and not config.benchmark:
            augmentation = Augmentation(config, rules)
            self.loaders["train"] = Loader(
                data.train, rules, threads, feed.allocate, augmentation, config.seed
            )
            if data.val:
                self.loaders["val"] = Loader(data.val, rules, threads, feed.allocate)

    def read(self, epoch: int, spans: Iterable[slice]) -> Iterator[Batch]:
        loader, config = self.loaders["train"], self._config
        order = epoch_order(config.seed, epoch, len(loader.source), config.num_examples)
        return loader.load((order[span] for span in spans), epoch)

    def training(self, epoch: int, spans: Iterable[slice]) -> Iterator[Tensors]:
        """One batch for each span of positions in the epoch's order. Spans are drawn a few batches ahead."""
        if self._config.benchmark:
            images, labels = self.feed.synthetic(
                self.plan.device_batch_sizes[self.plan.rank], self._config.num_classes
            )
            return ((images[: span.stop - span.start], labels[: span.stop - span.start]) for span in spans)
        return self.feed(self.read(epoch, spans))

    def validation(self) -> Iterator[Tensors]:
        loader = self.loaders["val"]
        return self.feed(loader.load(self.plan.validation(len(loader.source))))
