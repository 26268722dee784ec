"""Which options of `paceline train` go together. No option is accepted and then ignored."""

from typing import NoReturn

from paceline.config.data_rules import DATA_MOOT, check_data
from paceline.config.options import Moot, flag
from paceline.config.train import ONE_HOST_STORES, SGD_FAMILY, ProcessOptions, TrainConfig
from paceline.errors import InputError

PROCESS_MOOT = (
    Moot(("gc_threshold",), ("gc_type",), lambda c: c.gc_type != "2bit", "unless --gc-type is 2bit"),
    Moot(
        ("gc_rank",),
        ("gc_type",),
        lambda c: c.gc_type not in ("powersgd", "auto"),
        "unless --gc-type is powersgd or auto",
    ),
    Moot(
        ("num_servers", "max_staleness"),
        ("kv_store",),
        lambda c: c.kv_store != "dist_async",
        "unless --kv-store is dist_async; a synchronous job folds its servers into the workers",
    ),
)
ADAM_LR_MOOT = Moot(
    ("adam_lr",),
    ("optimizer",),
    lambda c: c.optimizer != "muon" and (c.recipe != "fast" or c.is_set("optimizer")),
    "unless --optimizer is muon",
)
MOOT = (
    *DATA_MOOT,
    *PROCESS_MOOT,
    Moot(
        ("batch_size",),
        ("device_batch_size",),
        lambda c: c.device_batch_size is not None,
        "beside --device-batch-size",
    ),
    ADAM_LR_MOOT,
    Moot(("num_layers", "initializer"), ("pretrained",), lambda c: bool(c.pretrained), "beside --pretrained"),
    Moot(
        ("network",),
        ("pretrained",),
        # Naming module:function is how the user allows a model's own code to be imported.
        lambda c: bool(c.pretrained) and ":" not in c.network,
        "beside --pretrained, which brings its own network",
    ),
    Moot(("mom",), ("optimizer",), lambda c: c.optimizer in ("adagrad", "adadelta"), "on this optimizer"),
    Moot(
        ("lr_step_epochs", "lr_factor"),
        ("lr_schedule",),
        lambda c: c.lr_schedule != "step",
        "unless --lr-schedule is step",
    ),
    Moot(("lr_power",), ("lr_schedule",), lambda c: c.lr_schedule != "poly", "unless --lr-schedule is poly"),
    Moot(
        ("warmup_strategy",),
        ("warmup_epochs", "macrobatch_size"),
        lambda c: c.warmup_strategy != "lars" and not c.macrobatch_size and not c.warmup_epochs,
        "without --warmup-epochs or --macrobatch-size",
    ),
    Moot(
        ("warmup_epochs",),
        ("warmup_strategy",),
        lambda c: c.warmup_strategy == "lars",
        "with --warmup-strategy lars, which replaces the rise",
    ),
    Moot(("save_period",), ("model_prefix",), lambda c: not c.model_prefix, "without --model-prefix"),
    Moot(("load_epoch",), ("model_prefix",), lambda c: not c.model_prefix, "without --model-prefix"),
)


def check(config: TrainConfig) -> None:
    """Refuse settings that contradict each other."""
    check_data(config)
    check_processes(config)
    if config.warmup_strategy == "lars" and config.optimizer not in SGD_FAMILY:
        raise InputError(f"--warmup-strategy lars is a form of SGD; it can't go with {config.optimizer}.")
    if config.kv_store == "dist_async" and config.macrobatch_size:
        raise InputError("dist_async applies each batch as it arrives, so it can't form a --macrobatch-size.")
    if config.kv_store == "dist_async":
        for name in ("clip_grad", "weight_average"):
            if getattr(config, name):
                raise InputError(
                    f"dist_async updates the weights in pieces on its servers, so it has no {flag(name)}."
                )
    if config.monitor and config.compile:
        raise InputError("--monitor can't see the outputs inside a compiled network; drop --compile.")
    if config.load_epoch is not None and config.load_epoch >= config.num_epochs:
        raise InputError(
            f"--load-epoch {config.load_epoch} leaves nothing to train: --num-epochs ({config.num_epochs}) "
            "is the epoch at which to end. Raise it."
        )


def check_processes(config: ProcessOptions) -> None:
    if config.node_rank >= config.nodes:
        raise InputError(f"-nr counts from 0, so with -n {config.nodes} it must be under {config.nodes}.")
    if config.gpus and config.devices not in (None, len(config.gpus)):
        raise InputError(f"--gpus names {len(config.gpus)} GPUs but -g asks for {config.devices}; drop one.")
    if config.nodes > 1 and "kv_store" in config.given and config.kv_store in ONE_HOST_STORES:
        raise InputError(
            f"the store '{config.kv_store}' works within one worker, not -n {config.nodes}. Use dist_sync."
        )


def refuse_moot(name: str, rule: Moot) -> NoReturn:
    raise InputError(f"{flag(name)} would have no effect {rule.reason}. Leave it out.")
