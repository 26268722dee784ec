"""Every option of `paceline train`, once."""

import os
from dataclasses import dataclass

from paceline.config.data import MAX_CLASSES, AugmentOptions, DataOptions
from paceline.config.options import (
    NAME,
    PATH,
    SWITCH,
    Kind,
    Settings,
    choice,
    comma_list,
    integer,
    number,
    option,
)

MAX_BATCH = 2**20

SGD_FAMILY = ("sgd", "nag", "ccsgd", "lbsgd")
OPTIMIZERS = (
    *SGD_FAMILY,
    "adam",
    "adamw",
    "adamax",
    "nadam",
    "adagrad",
    "adadelta",
    "rmsprop",
    "lars",
    "lamb",
    "muon",
)
NEAREST_OPTIMIZER = {"signum": "adam", "dcasgd": "sgd", "ftml": "adam", "sgld": "sgd", "ftrl": "adagrad"}
ONE_HOST_STORES = ("local", "device", "nccl")
STORES = (*ONE_HOST_STORES, "dist", "dist_sync", "dist_device_sync", "dist_async")
CODECS = ("none", "fp16", "bf16", "2bit", "powersgd", "auto")
RECIPES = ("classic", "fast")


def _optimizer(text: str) -> str:
    if nearest := NEAREST_OPTIMIZER.get(text.lower()):
        raise ValueError(f"PyTorch and timm have no such update rule. The nearest one is {nearest}.")
    return choice(*OPTIMIZERS).parse(text)


def _step_epochs(text: str) -> tuple[int, ...] | str:
    # MXNet's `pow2` stays text until `config.load` turns it into the poly schedule.
    return text if text.startswith("pow") else comma_list(integer(), "").parse(text)


def _loss_name(text: str) -> str:
    return choice("ce", "nll").parse(text.removesuffix("_loss").removesuffix("-loss"))


@dataclass(frozen=True)
class NetworkOptions(Settings):
    """Network."""

    network: str = option(
        "resnet", NAME, "One of MXNet's names, compact, compact-wide, a timm name, or module:function."
    )
    pretrained: str = option(
        "",
        Kind("MODEL", os.path.expanduser),
        "Fine-tune this model: a timm name, a run folder, a model file or an MXNet .params file.",
    )
    num_layers: int | None = option(
        None, integer(1, 10_000), "The depth.", auto="50 for the ResNets, or 20 on images of up to 32 px"
    )
    initializer: str = option(
        "default",
        choice("default", "xavier", "msra", "orthogonal", "normal", "uniform", "one", "zero"),
        "How the weights start.",
    )
    dtype: str = option(
        "float32",
        choice("float32", "bfloat16", "float16"),
        "The arithmetic of convolutions and matrix products. Weights stay float32.",
    )
    compile: bool = option(
        False,
        SWITCH,
        "Run the network through torch.compile.",
        auto="on for a long run on a GPU",
        per_host=True,
    )


@dataclass(frozen=True)
class OptimizeOptions(Settings):
    """Optimisation."""

    num_epochs: int = option(100, integer(1, 10**6), "The epoch at which to end.", aliases=("--epochs",))
    max_steps: int | None = option(None, integer(1), "End the run, with validation, after so many updates.")
    batch_size: int = option(
        128, integer(1, MAX_BATCH), "Images per step for a worker, divided among its devices.", per_host=True
    )
    device_batch_size: int | None = option(
        None, integer(1, MAX_BATCH), "Images per step for a device, instead of --batch-size.", per_host=True
    )
    optimizer: str = option("sgd", Kind("NAME", _optimizer), f"One of {', '.join(OPTIMIZERS)}.")
    lr: float = option(0.1, number(), "The learning rate; the peak of a one-cycle schedule.")
    adam_lr: float = option(
        0.01, number(), "With muon, AdamW's rate for the rest: biases, norms, depthwise filters and the head."
    )
    mom: float = option(
        0.9,
        number(0, 0.9999),
        "Momentum, or beta1 for Adam and its kin.",
        auto="0.9; 0.8 for muon, 0 for rmsprop",
    )
    wd: float = option(1e-4, number(), "Weight decay, on all parameters but biases.")
    clip_grad: float = option(0.0, number(), "Scale the job's mean gradient down to this norm; 0 doesn't.")
    label_smoothing: float = option(0.0, number(0, 0.99), "Spread this share of each label over all classes.")
    weight_average: float = option(
        0.0,
        number(0, 0.999999),
        "Validate and save a moving average of the weights, with this decay per step, such as 0.999.",
    )
    lr_schedule: str = option("step", choice("step", "poly", "cosine", "onecycle"), "How the rate changes.")
    lr_step_epochs: tuple[int, ...] = option(
        (30, 60),
        Kind("N,N,...", _step_epochs),
        "The epochs at which it drops. pow2 means poly, with power 2.",
    )
    lr_factor: float = option(0.1, number(), "What a drop multiplies it by. 1 or more keeps it constant.")
    lr_power: float = option(2.0, number(0, 100), "The power of the poly schedule.")
    macrobatch_size: int = option(
        0,
        integer(),
        "Accumulate k global batches, enough for this many images, per update. SGD's rate warms up to k*lr.",
    )
    warmup_epochs: float = option(
        0.0,
        number(),
        "Epochs in which the rate rises: from lr to k*lr for SGD with a macrobatch, else from zero.",
        auto="5 for SGD with a macrobatch, else 0",
    )
    warmup_strategy: str = option(
        "linear",
        choice("linear", "power2", "sqrt", "lars"),
        "The shape of the rise. lars scales SGD's rate for each layer instead.",
    )
    seed: int = option(0, integer(0, 2**63 - 1), "Seeds the weights, the order and the augmentation.")


@dataclass(frozen=True)
class ProcessOptions(Settings):
    """Devices and hosts."""

    gpus: tuple[int, ...] | None = option(
        None,
        comma_list(integer(0, 1023), "0,1,..."),
        "The GPUs to use, counted among the visible ones. '' means the CPU.",
        auto="all, or else the CPU",
        per_host=True,
    )
    devices: int | None = option(
        None,
        integer(1, 256),
        "Device processes per worker, on the CPU too.",
        aliases=("-g",),
        auto="one per GPU, or one",
        per_host=True,
    )
    kv_store: str = option(
        "device",
        choice(*STORES),
        "local sums on the CPU, the others on the GPUs. dist* span workers; dist_async waits for no one.",
        auto="device, or dist_sync with several workers",
    )
    gc_type: str = option(
        "none", choice(*CODECS), "Gradient compression. auto times the link and the step, and picks one."
    )
    gc_threshold: float | None = option(
        None,
        number(1e-30),
        "Gives 2bit MXNet's fixed rule, on a device's gradient summed over its batch.",
        auto="levels that adapt",
    )
    gc_rank: int = option(4, integer(1, 256), "The rank of powersgd's approximation.")
    num_servers: int | None = option(
        None,
        integer(1, 1024),
        "Servers for dist_async.",
        aliases=("-s",),
        auto="the launcher's, or one per worker",
    )
    max_staleness: int | None = option(
        None,
        integer(0),
        "dist_async drops a gradient if more updates than this came while it was computed.",
        auto="16 per device process",
    )
    nodes: int = option(
        1,
        integer(1, 4096),
        "How many workers you start by hand. They meet at $MASTER_ADDR and $MASTER_PORT (29500).",
        aliases=("-n",),
        per_host=True,
    )
    node_rank: int = option(
        0,
        integer(0, 4095),
        "Which of them this is; 0 runs at $MASTER_ADDR.",
        aliases=("-nr", "--nr"),
        per_host=True,
    )
    address: str = option(
        "",
        Kind("IP|INTERFACE", str),
        "This host's address for the job.",
        auto="from the route to the master",
        per_host=True,
    )
    allow_public_address: bool = option(
        False,
        SWITCH,
        "Listen on a public address, although the exchange has no authentication.",
        per_host=True,
    )


@dataclass(frozen=True)
class OutputOptions(Settings):
    """Output."""

    out: str = option(
        "",
        PATH,
        "The run folder. The same command goes on from the newest checkpoint there.",
        auto="a new one under runs/",
        per_host=True,
    )
    disp_batches: int = option(20, integer(1), "Report every so many batches.")
    top_k: int = option(0, integer(0, MAX_CLASSES), "Also report the top-K accuracy.")
    loss: tuple[str, ...] = option(
        (), comma_list(Kind("", _loss_name), "ce,nll"), "Also report the loss under MXNet's names."
    )
    monitor: int = option(
        0, integer(), "Every so many batches, print the RMS of each output, parameter and statistic."
    )
    profile_worker_suffix: str = option(
        "",
        PATH,
        "Write a Chrome trace of the first ten batches here; with several processes, to rankN_ and this.",
        per_host=True,
    )
    profile_server_suffix: str = option("", PATH, "Likewise for each server process.")
    model_prefix: str = option(
        "", PATH, "Save checkpoints as PREFIX-0001.safetensors and so on.", per_host=True
    )
    save_period: int = option(1, integer(1), "Save one every so many epochs.")
    load_epoch: int | None = option(
        None, integer(0, 10**6), "Go on from the prefix's checkpoint of this epoch."
    )
    checkpoint_seconds: float = option(
        300.0, number(), "Save a checkpoint in the run folder this often, and at the end of each epoch."
    )
    stall_seconds: float = option(
        600.0,
        number(1),
        "A process that takes longer for one batch, compilation aside, prints its stack and fails.",
    )
    config: str = option("", PATH, "A TOML file of these options. Flags beat it.", per_host=True)
    recipe: str = option(
        "classic",
        choice(*RECIPES),
        "A preset; fast chooses for the least time to accuracy. Flags and --config beat it.",
    )


@dataclass(frozen=True)
class TrainConfig(
    DataOptions, AugmentOptions, NetworkOptions, OptimizeOptions, ProcessOptions, OutputOptions
):
    """Train an image classifier, on one device or many."""
