"""Time to accuracy on CIFAR-10, from the command to its end, beside the peers on the same cores."""

import statistics
import sys
import time
from typing import NamedTuple

import numpy as np

from benchmarks import harness
from benchmarks.accuracy import cifar
from benchmarks.harness import HERE, PACELINE, PEERS, WORK, peer_python, records, run, spread, table
from benchmarks.hosts import Network, finish, last_json, start_ddp, start_mxnet, start_ours
from paceline.data.formats import open_source
from paceline.data.preprocess import Preprocessing
from paceline.report.chart import Series, chart_svg

SEEDS = (1, 2, 3)
PLOT = HERE.parent / "docs/time-to-accuracy.svg"


class Timed(NamedTuple):
    seconds: float
    # Seconds since the command and top-1 in percent, after each epoch.
    curve: list[tuple[float, float]]

    @property
    def top1(self):
        return self.curve[-1][1]


def arrays():
    """The packs, decoded for the peers before any clock starts."""
    path, parts = WORK / "cifar10.npz", {}
    if not path.exists():
        for part in ("train", "test"):
            source = open_source(str(harness.data_file(f"cifar10-{part}.rec")))
            images = parts[f"{part}_images"] = np.empty((len(source), 32, 32, 3), np.uint8)
            for index, image in enumerate(images):
                Preprocessing((3, 32, 32), 32, (), ()).render(source.picture(index), image)
            parts[f"{part}_labels"] = source.labels.astype(np.int64)
        np.savez(path, **parts)
    return path


def noted(seconds, curve):
    print(f"  {seconds:.1f} s: {[(round(t), round(y, 1)) for t, y in curve]}", file=sys.stderr, flush=True)
    return Timed(seconds, curve)


def ours(*flags, net=None):
    flags, start = [*cifar(), "--recipe", "fast", *flags], time.time()
    if net:
        processes, out = start_ours(net, "train", *flags)
        finish(processes)
    else:
        run([*PACELINE, "train", *flags, "--out", out := harness.scratch()])
    return noted(
        time.time() - start, [(record["time"], 100 * record["top1"]) for record in records(out, "val")]
    )


def timed_peer(action):
    start = time.time()
    curve = [(at - start, 100 * top1) for at, top1 in last_json(action())["curve"]]
    return noted(time.time() - start, curve)


def stock_command(network, epochs, lr, pad, batch, seed, *flags):
    settings = ["--epochs", epochs, "--lr", lr, "--pad", pad, "--batch", batch, "--seed", seed]
    return [sys.executable, PEERS / "torch_cifar.py", network, "--arrays", arrays(), *settings, *flags]


def stock(*settings, env=None):
    command = stock_command(*settings)
    return timed_peer(lambda: run(command, env))


def shortest(target, epochs, seeds, train):
    """The runs of the fewest epochs, from `epochs` up, whose mean reaches the target."""
    for count in range(epochs, 10 * epochs):
        runs = [train(count, seed) for seed in seeds]
        if statistics.fmean(timed.top1 for timed in runs) >= target:
            return runs
    raise RuntimeError(f"{target}% was not reached")


# The peers' rates, padding and first lengths below were tuned on a split of the training set.
TUNED = ("--tuned", "--amp") if harness.has_fast_bfloat16() else ("--tuned",)


def one_host():
    own = ("--gpus", "", "--network", "resnet", "--num-layers", 20)
    return {
        "Paceline": shortest(80, 2, SEEDS, lambda n, seed: ours(*own, "--epochs", n, "--seed", seed)),
        "stock PyTorch": shortest(80, 4, SEEDS, lambda n, seed: stock("small:20", n, 0.5, 0, 128, seed)),
        "tuned PyTorch": shortest(
            80,
            4,
            SEEDS[:1],
            lambda n, seed: stock("small:20", n, 0.5, 0, 128, seed, *TUNED, env=harness.KEEP_MEMORY),
        ),
    }


def tutorial(net, target):
    """Its rate is constant, so it is stopped at the first epoch that reaches the target."""
    command = [peer_python("mxnet"), PEERS / "mxnet_cifar.py", arrays(), 10]
    processes = start_mxnet(net, command)
    try:
        lines = (line for line in processes[0].stdout if line.startswith("{"))
        return next(line for line in lines if 100 * last_json(line)["curve"][-1][1] >= target)
    finally:
        for process in processes:
            process.kill()
            process.wait()


def gigabit():
    with Network(2, rate="1gbit") as net:
        return {
            "Paceline": shortest(68.8, 1, [1], lambda n, seed: ours("--epochs", n, "--seed", seed, net=net)),
            "MXNet's tutorial": [timed_peer(lambda: tutorial(net, 68.8))],
        }


def fast_ethernet():
    def ddp(epochs, seed):
        command = stock_command("resnet18", epochs, 0.3, 0, 128, seed, *TUNED, "--ddp", "powersgd")
        return timed_peer(lambda: finish(start_ddp(net, command)))

    with Network(2, rate="100mbit") as net:
        own = ("--network", "resnet18")
        return {
            "Paceline": shortest(
                70, 1, [1], lambda n, seed: ours(*own, "--epochs", n, "--seed", seed, net=net)
            ),
            "DistributedDataParallel, PowerSGD hook": shortest(70, 4, [1], ddp),
        }


def rows_of(case, target, results):
    own = statistics.median(timed.seconds for timed in results["Paceline"])
    for name, runs in results.items():
        seconds, is_ours = [timed.seconds for timed in runs], name == "Paceline"
        sooner = "" if is_ours else f"{statistics.median(seconds) / own:.1f}x"
        scores = ", ".join(f"{timed.top1:.1f}" for timed in runs)
        yield [case * is_ours, name, len(runs[0].curve), scores, spread(seconds), sooner, target * is_ours]


def measure():
    arrays()
    third, second, first = fast_ethernet(), gigabit(), one_host()
    curves = [Series(name, runs[0].curve) for name, runs in first.items()]
    PLOT.write_text(chart_svg(curves, "Seconds since the command", "Top-1, %", title="ResNet-20 on CIFAR-10"))
    rows = [
        *rows_of("ResNet-20 to 80%", "2.5x stock", first),
        *rows_of("Any network to 68.8%, two hosts, 1 Gbit/s", "10x", second),
        *rows_of("ResNet-18 to 70%, two hosts, 100 Mbit/s", "2x", third),
    ]
    return table(["Case", "", "Epochs", "Top-1, %", "Seconds", "Paceline is sooner by", "Target"], rows)
