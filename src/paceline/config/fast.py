"""What `--recipe fast` chooses from the data and the hardware. docs/recipes.md gives the evidence."""

import math
from dataclasses import dataclass

from paceline.config.rules import ADAM_LR_MOOT, refuse_moot
from paceline.config.train import SGD_FAMILY, TrainConfig

# From this many large photos on, the published ImageNet recipes apply. Below it, pretrained weights win.
IMAGENET_SIZED = 200_000
# With fewer images, a split would say nothing and cost much.
LEAST_TO_SPLIT = 30
# Each rule's peak rate at a global batch of 128. Muon's follows from the number of steps.
RATES = dict.fromkeys(SGD_FAMILY, 0.2) | {"lars": 5.0, "lamb": 0.02, "adadelta": 1.0, "adagrad": 0.05}
ADAM_RATE = 0.003
WARMUP_SHARE = 0.05
# A short run takes smaller batches, to have so many updates.
LEAST_STEPS = 250


@dataclass(frozen=True)
class Facts:
    """The same on every rank. The hardware is the weakest in the job."""

    small_images: bool
    # The typical short side of the files.
    file_side: int
    gpu: bool
    gpu_gib: float
    # The quickest precision.
    dtype: str
    ranks: int
    workers: int


def held_out_share(count: int) -> float:
    """A fifth of a few hundred images, a tenth of more, and never much over 10,000."""
    if count < LEAST_TO_SPLIT:
        return 0.0
    return 0.2 if count < 1000 else float(f"{min(0.1, 10_000 / count):.1g}")


def choose_model(config: TrainConfig, facts: Facts) -> TrainConfig:
    if config.given & {"network", "num_layers", "initializer", "pretrained", "load_epoch"}:
        return config
    if facts.small_images:
        return config.decide(network="compact-wide" if facts.gpu else "compact")
    if config.num_examples >= IMAGENET_SIZED:
        return config.decide(network="resnet50")
    return config.decide(pretrained=f"timm/resnet{50 if facts.gpu else 18}.a1_in1k")


def choose_training(config: TrainConfig, facts: Facts) -> TrainConfig:
    """The input's shape must be filled in, and a pretrained model's defaults too."""
    side = min(config.image_shape[1:])
    config = config.decide(dtype=facts.dtype)
    if facts.workers > 1:
        config = config.decide(gc_type="auto")
    copies = round(side * 8 / 7)
    if config.random_resized_crop and facts.file_side > 1.25 * copies and not config.benchmark:
        config = config.decide(cache_size=copies)
    if not config.pretrained:
        config = _from_random_weights(config, facts, side)
    if config.optimizer == "muon" and config.gc_type in ("powersgd", "auto"):
        # Muon lives on the weak directions of the gradient, which a low rank delays.
        config = config.decide(gc_rank=16)
    if "adam_lr" in config.given and config.optimizer != "muon":
        refuse_moot("adam_lr", ADAM_LR_MOOT)
    return config


def _from_random_weights(config: TrainConfig, facts: Facts, side: int) -> TrainConfig:
    is_imagenet = config.num_examples >= IMAGENET_SIZED and not facts.small_images
    images_to_see = 1_000_000 if facts.gpu else 400_000 if facts.small_images else 50_000
    epochs = 30 if is_imagenet else min(100, max(2, round(images_to_see / config.num_examples)))
    # Servers hold pieces of tensors, and Muon needs whole ones.
    is_sgd = is_imagenet or config.kv_store == "dist_async" or config.warmup_strategy == "lars"
    config = config.decide(num_epochs=epochs, optimizer="nag" if is_sgd else "muon")

    if not config.is_set("batch_size"):
        config = config.decide(device_batch_size=_device_batch(config, facts, side))
    batch = (config.device_batch_size or 0) * facts.ranks or config.batch_size * facts.workers
    steps = config.num_epochs * config.num_examples / max(batch, config.macrobatch_size)
    if config.optimizer == "muon":
        rate = min(0.2, 2.5 / math.sqrt(steps))
    elif is_imagenet and config.optimizer in SGD_FAMILY:
        rate = min(2.0, batch / 2048)
    else:
        rate = RATES.get(config.optimizer, ADAM_RATE) * math.sqrt(batch / 128)
    config = config.decide(lr=float(f"{rate:.2g}"))
    if config.lr_schedule != "onecycle" and config.warmup_strategy != "lars":
        config = config.decide(warmup_epochs=round(WARMUP_SHARE * config.num_epochs, 2))

    if facts.small_images and config.pad_size and config.num_epochs < 30:
        # Shifts only slow a run down until it has seen each image several times.
        config = config.decide(pad_size=0 if config.num_epochs <= 4 else 2)
    if is_imagenet and config.network.startswith("resnet"):
        config = config.decide(start_size=side // 2)
    if is_imagenet and config.kv_store != "dist_async":
        config = config.decide(weight_average=0.999)
    return config


def _device_batch(config: TrainConfig, facts: Facts, side: int) -> int:
    if facts.small_images:
        batch = 512 if facts.gpu else 128
    else:
        # ResNet-50 in mixed precision holds about 50 MB per image of 224 px. This fills under half a GPU.
        batch = min(256, int(8 * facts.gpu_gib * (224 / side) ** 2)) if facts.gpu else 32
    batch = min(batch, config.num_epochs * config.num_examples // (LEAST_STEPS * facts.ranks))
    return max(16, batch // 32 * 32)
