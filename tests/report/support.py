"""Run folders with known figures, and reading a page back."""

import json
import re
from html import unescape
from pathlib import Path

import tomli_w

from paceline.cli import dispatch

LOGS = Path(__file__).with_name("logs")
HOSTILE = [
    "<script>window.hacked=1</script>",
    '"><img src=x onerror="window.hacked=1">',
    "<style>*{display:none}",
    "&amp; 猫 \u202e",
    "w" * 300,
]


def make_run(
    folder, *, hosts=("a",), speed=100.0, epochs=3, batches=4, names=("cat", "dog"), resumed_at=(), **settings
):
    """Batches have 10 images, and each worker spends 20% of its time on data and 30% on the network."""
    folder.mkdir(parents=True)
    time, lag, lines = 0.0, 1.7e9, []

    def add(kind, epoch, batch, count):
        seconds, step = count / speed, epoch * batches + batch
        split = {"data_s": 0.2 * seconds, "compute_s": 0.5 * seconds, "network_s": 0.3 * seconds}
        top1 = step / (epochs * batches + 4)
        record = {
            "kind": kind,
            "time": time,
            "epoch": epoch,
            "batch": batch,
            "step": step,
            "samples": 10 * step,
        }
        record |= {"count": count, "loss": 2 - top1, "top1": top1, "top5": 1.0, "date": time + lag}
        if kind != "val":
            workers = [{"host": host, "samples_per_second": speed / len(hosts)} | split for host in hosts]
            record |= {"lr": 0.1, "seconds": seconds, "samples_per_second": speed, "workers": workers}
        lines.append(json.dumps(record) + "\n")

    for epoch in range(epochs):
        lag += 30 * (epoch in resumed_at)
        for batch in range(1, batches + 1):
            time += 10 / speed
            add("train", epoch, batch, 10)
        add("epoch", epoch, batches, 10 * batches)
        add("val", epoch, batches, 10)
    (folder / "metrics.jsonl").write_text("".join(lines))
    config = {"network": "mlp", "num_examples": 10 * batches} | settings
    (folder / "config.toml").write_text(tomli_w.dumps(config), encoding="utf-8")
    summary = {
        "status": "finished",
        "samples_per_second": speed,
        "seconds": time,
        "restarts": len(resumed_at),
    }
    edit_json(folder / "summary.json", **summary, workers=len(hosts), device_processes=len(hosts))
    size = len(names)
    pairs = [[n, n, 40] for n in range(size)]
    pairs += [[n, (n + 1 + 37 * k) % size, 1 + k % 3] for n in range(size) for k in range(1 + size // 50)]
    edit_json(
        folder / "confusions.json", step=epochs * batches, class_names=list(names), pairs=pairs, worst=[]
    )
    return folder


def edit_json(path, **values):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | values))


def report(out, *arguments):
    assert dispatch(["report", *map(str, arguments), "--out", str(out)]) == 0
    return out.read_text(encoding="utf-8")


def _text(markup):
    return unescape(re.sub("<[^>]*>", "", markup))


def rows(page, title):
    """The body of the table under this heading."""
    body = page.split(f"<h3>{title}</h3>")[1].split("<tbody>")[1].split("</tbody>")[0]
    return [list(map(_text, re.findall("<t[hd].*?</t[hd]>", row))) for row in body.split("</tr>")[:-1]]


def facts(page):
    """The tiles and the settings."""
    return {_text(name): _text(value) for name, value in re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", page)}
