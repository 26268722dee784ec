"""Whole commands, from typing them to their end."""

import json
import time

from benchmarks.harness import PACELINE, run, scratch, spread, table, take_turns


def seconds(*arguments):
    start = time.perf_counter()
    run([*PACELINE, *arguments])
    return time.perf_counter() - start


def measure():
    scores = []

    def demo():
        taken = seconds("demo", "--out", out := scratch())
        scores.append(json.loads((out / "summary.json").read_text())["val_top1"])
        return taken

    times = take_turns({"help": lambda: seconds("train", "--help"), "demo": demo})
    rows = [
        ["`paceline train --help`", spread(times["help"], 2), "0.4 s"],
        [f"`paceline demo`, to {min(scores):.1%}", spread(times["demo"], 1), "80% in 60 s"],
    ]
    return table(["Command", "Seconds", "Target"], rows)
