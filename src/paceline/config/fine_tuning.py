"""The defaults that `--pretrained` brings, under any recipe."""

from paceline.config.train import SGD_FAMILY, TrainConfig

# Far under what each rule takes from random weights.
RATES = dict.fromkeys(SGD_FAMILY, 0.003) | {"muon": 0.005, "lars": 0.3, "lamb": 0.002, "adadelta": 0.1}
ADAM_RATE = 3e-4


def fine_tuning_defaults(config: TrainConfig) -> TrainConfig:
    """`num_examples` must be filled in."""
    # 12 epochs for 300 images, 6 for 3,000 and 3 for 30,000.
    epochs = round(12 * (300 / config.num_examples) ** 0.3)
    config = config.decide(num_epochs=min(20, max(3, epochs)), optimizer="adamw")
    config = config.decide(lr=RATES.get(config.optimizer, ADAM_RATE))
    if config.optimizer == "muon":
        config = config.decide(adam_lr=ADAM_RATE)
    if not config.device_batch_size and config.num_examples < 10_000:
        config = config.decide(batch_size=32)
    if not config.given & {"lr_step_epochs", "lr_factor"}:
        config = config.decide(lr_schedule="cosine")
    if config.lr_schedule != "onecycle" and config.warmup_strategy != "lars" and not config.macrobatch_size:
        config = config.decide(warmup_epochs=config.num_epochs / 10)
    # A few epochs can't make up for crops that miss the subject.
    return config.fill(min_random_area=min(0.35, config.max_random_area))
