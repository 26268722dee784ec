import json
import os
import re
import sys

import pytest
import torch
from helpers import NETS, PACELINE, Job, make_rec, metrics, paceline, summary, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from paceline.cli.demo import DATA
from paceline.errors import InputError

SMALL = ["--network", f"{NETS}:normed", "--batch-size", 10]


def test_demo(tmp_path):
    result = paceline("demo", cwd=tmp_path).ok()
    [out] = (tmp_path / "runs").iterdir()
    assert summary(out)["val_top1"] > 0.8
    assert (summary(out)["val_count"], summary(out)["device_processes"]) == (1000, 2)
    assert "paceline train --data-train" in result.out
    assert sum(file.stat().st_size for file in DATA.iterdir()) < 3_000_000


def test_lines_files_and_events_tell_the_same(tmp_path, train_here, capfd):
    data = make_rec(tmp_path / "ten.rec", [n % 10 for n in range(50)])
    flags = ["--epochs", 2, "--disp-batches", 2, "--top-k", 3, "--loss", "ce,nll", "--lr-step-epochs", 1]
    out = train_here("--data-train", data, "--data-val", data, *SMALL, *flags)
    text = capfd.readouterr().out
    assert text == (out / "logs/worker-0.log").read_text()
    names = ("accuracy", "loss", "top_k_accuracy_5", "top_k_accuracy_3", "cross-entropy", "nll-loss")
    figures = "".join(rf"\t{name}=\d\.\d{{6}}" for name in names)
    assert re.findall(rf"(?m)^Epoch\[1\] Batch \[(\d)\]\tSpeed: [\d.]+ samples/sec{figures}$", text) == [
        "2",
        "4",
        "5",
    ]
    assert "Update[6]: Change learning rate to 1.00000e-02" in text
    assert text.splitlines()[-1].startswith("Total time: ")

    def as_parse_log_reads(what):
        return [float(value) for value in re.findall(rf"Epoch\[\d+\] {what}.*=([.\d]+)", text)]

    assert as_parse_log_reads("Train-accuracy") == [record["top1"] for record in metrics(out, "epoch")]
    assert as_parse_log_reads("Validation-accuracy") == [record["top1"] for record in metrics(out, "val")]
    assert as_parse_log_reads("Time") == pytest.approx(
        [r["seconds"] for r in metrics(out, "epoch")], abs=1e-3
    )

    expected = {
        "status": "finished",
        "steps": 10,
        "samples": 100,
        "workers": 1,
        "val_count": 50,
        "restarts": 0,
    }
    assert summary(out).items() >= expected.items()
    assert summary(out)["samples_per_second"] == pytest.approx(
        100 / sum(r["seconds"] for r in metrics(out, "train"))
    )
    for record in metrics(out, "train"):
        [worker] = record["workers"]
        assert worker["data_s"] + worker["compute_s"] + worker["network_s"] == pytest.approx(
            record["seconds"]
        )
    events = EventAccumulator(str(out / "tensorboard")).Reload()
    for kind, keys in {
        "train": ("loss", "top1", "top5", "lr", "samples_per_second"),
        "val": ("loss", "top1", "top5"),
    }.items():
        for key in keys:
            scalars = {event.step: event.value for event in events.Scalars(f"{kind}/{key}")}
            assert scalars == pytest.approx({record["step"]: record[key] for record in metrics(out, kind)})


def test_saved_settings_repeat_the_run(rec, train_here):
    first = train_here("--data-train", rec, *SMALL, "--max-steps", 7, "--lr-schedule", "cosine", out="first")
    again = train_here("--config", first / "config.toml", out="again")
    assert (summary(again)["steps"], summary(again)["samples"]) == (7, 70)
    torch.testing.assert_close(weights(again), weights(first), rtol=0, atol=0)


def test_another_runs_folder_is_left_alone(rec, train_here):
    out = train_here("--data-train", rec, *SMALL, "--max-steps", 1)
    before = {path: path.read_bytes() for path in out.rglob("*") if path.is_file()}
    with pytest.raises(InputError, match="holds a different run"):
        train_here("--data-train", rec, *SMALL, "--max-steps", 1, "--lr", 0.5)
    assert {path: path.read_bytes() for path in out.rglob("*") if path.is_file()} == before


def test_monitor_and_profiler(rec, train_here, capfd, tmp_path):
    flags = [
        "--max-steps",
        3,
        "--monitor",
        2,
        "--initializer",
        "one",
        "--profile-worker-suffix",
        "trace.json",
    ]
    train_here("--data-train", rec, *SMALL, *flags)
    lines = {
        (n, name): float(rms)
        for n, name, rms in re.findall(r"Batch:  +(\d+) (\S+) +(\S+)", capfd.readouterr().out)
    }
    assert {n for n, _ in lines} == {"1", "3"} and ("3", "1.running_var") in lines
    assert (lines["1", "0.weight"], lines["1", "1_output"]) == pytest.approx((1, 1), abs=1e-3)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::convolution_backward" for event in events) == 3


def test_benchmark_needs_no_data(train_here):
    out = train_here(
        "--benchmark",
        1,
        "--network",
        "resnet18",
        "--image-shape",
        "3,32,32",
        "--batch-size",
        4,
        "--max-steps",
        2,
    )
    assert (summary(out)["samples"], summary(out)["val_top1"]) == (8, None)
    assert weights(out)["fc.weight"].shape == (1000, 512)


def test_a_network_that_needs_the_standard_layout(rec, train_here):
    assert (
        summary(train_here("--data-train", rec, "--network", f"{NETS}:Viewing", "--max-steps", 1))["steps"]
        == 1
    )


def test_compiling_gives_the_same_weights(folders, train_here):
    flags = ["--data-train", folders, "--network", "mlp", "--batch-size", 8, "--max-steps", 3, "--lr", 0.01]
    torch._dynamo.utils.counters.clear()
    compiled = train_here(*flags, "--compile", out="compiled")
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
    torch.testing.assert_close(weights(compiled), weights(train_here(*flags)), rtol=1e-4, atol=1e-5)


def test_a_terminal_gets_the_live_display(rec, tmp_path):
    command = [
        *PACELINE,
        "train",
        "--data-train",
        rec,
        "--data-val",
        rec,
        *SMALL,
        "--epochs",
        2,
        "--out",
        tmp_path,
    ]
    script = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"
    with open(os.devnull) as nothing:
        screen = (
            Job([sys.executable, "-c", script, *command], {"TERM": "xterm"}, stdin=nothing).finish().ok().out
        )
    assert "Epoch 2/2" in screen and "Epoch 2  validation" in screen and "Speed:" not in screen
    assert "Speed:" in (tmp_path / "logs/worker-0.log").read_text()
