"""`paceline demo`: a real training run on the images that ship with the package."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from paceline.cli import train
from paceline.config.options import PATH, option, parse_flags

DATA = Path(__file__).parents[1] / "demo"
FLAGS = shlex.split(
    "--network resnet --num-layers 8 --num-epochs 8 --batch-size 64 --lr 0.2 --lr-schedule onecycle "
    "--optimizer nag --pad-size 1 --fill-value 0 --disp-batches 100 -g 2 --gpus ''"
)
NEXT = """
Next, train on your own images, with one subfolder per class:
  paceline train --data-train photos/ --recipe fast --out runs/photos
  paceline predict runs/photos new.jpg
Or on several machines:
  paceline launch -n 2 -H hosts paceline train ...
'paceline train --help' lists the options."""


@dataclass(frozen=True)
class DemoOptions:
    """Train a small ResNet with two processes on 5,000 Fashion-MNIST images (Zalando Research, MIT licence)."""

    out: str = option("", PATH, "The run folder.", auto="a new one under runs/")


def run(argv: list[str]) -> int:
    options = DemoOptions(**parse_flags(DemoOptions, argv, "demo"))
    data = ["--data-train", str(DATA / "train.rec"), "--data-val", str(DATA / "val.rec")]
    status = train.run([*data, "--classes", str(DATA / "classes.txt"), *FLAGS, f"--out={options.out}"])
    if not status:
        print(NEXT)
    return status
