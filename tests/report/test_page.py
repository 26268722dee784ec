import json
import sys

import pytest
from helpers import Job, paceline
from report.support import LOGS, edit_json, facts, make_run, report, rows

from paceline.errors import InputError
from paceline.report import history
from paceline.report.private import shareable, without_paths
from paceline.report.runfolder import read_folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.html"


def test_a_run_is_shown_with_its_own_figures(tmp_path, out):
    page = report(out, make_run(tmp_path / "run", hosts=("a", "b"), resumed_at=[2], lr=0.25))
    shown = {"Validation top-1": "75.00%", "Epochs": "3", "Time": "1.2 s", "Images/s": "100", "Restarts": "1"}
    assert facts(page).items() >= (shown | {"lr": "0.25"}).items()
    for chart in ("Accuracy by epoch", "Accuracy by time", "Loss by epoch", "Loss by time", "Learning rate"):
        assert f"<h3>{chart}</h3>" in page
    assert rows(page, "Where the time went") == [[h, "50", "20%", "50%", "30%", ""] for h in ("a:0", "b:1")]
    assert rows(page, "Restarts") == [["run", "2.00", "0.8 s", "30.0 s"]]
    assert rows(page, "Confusion matrix") == [["cat", "40", "1"], ["dog", "1", "40"]]


def test_runs_are_compared_with_the_smallest(tmp_path, out):
    two = make_run(tmp_path / "two", hosts=("a", "b"), speed=18)
    one = make_run(tmp_path / "one, alone", speed=10)
    other = make_run(tmp_path / "other", hosts=("a", "b"), speed=40, network="lenet")
    page = report(out, two, one, other)
    assert [row[:3] for row in rows(page, "Scaling")] == [
        ["two", "1.80x", "90%"],
        ["one, alone", "1.00x", "\N{EN DASH}"],
        ["other", "4.00x", "\N{EN DASH}"],
    ]
    assert "other does other work per image: it differs in network" in page
    assert "Time to 75.0%" in page and [row[4] for row in rows(page, "Results")] == [
        "6.7 s",
        "12.0 s",
        "3.0 s",
    ]
    assert rows(page, "Differences") == [["network", "mlp", "mlp", "lenet"]]


def test_runs_of_one_name_are_told_apart(tmp_path, out):
    first, second = make_run(tmp_path / "a/run"), make_run(tmp_path / "b/run")
    names = [row[0] for row in rows(report(out, first, second, first), "Results")]
    assert names == ["a/run (1)", "b/run", "a/run (3)"]


def test_a_run_that_was_killed_at_any_byte_has_a_report(tmp_path, out):
    folder = make_run(tmp_path / "run")
    (folder / "summary.json").unlink()
    (folder / "confusions.json").unlink()
    whole = (folder / "metrics.jsonl").read_bytes()
    for end in range(0, len(whole), 211):
        (folder / "metrics.jsonl").write_bytes(whole[:end])
        page = report(out, folder)
        assert "Unfinished" in page and "left out" not in page
        if steps := [json.loads(line)["step"] for line in whole[:end].split(b"\n")[:-1]]:
            assert (float(facts(page)["Epochs"]), facts(page)["Images/s"]) == (steps[-1] / 4, "100")


def test_damage_and_failure_are_told(tmp_path, out):
    folder = make_run(tmp_path / "run")
    edit_json(folder / "summary.json", status="failed", error="can't read /home/ann/My Photos/x.jpg: gone")
    edit_json(folder / "confusions.json", pairs=[[0, 7, 1]])
    with open(folder / "metrics.jsonl", "a") as file:
        file.write(
            '\0\0\n[1]\n{"kind": "val", "epoch": 3, "batch": 4, "time": 2, "loss": null, "top1": null}\n'
        )
    page = report(out, folder)
    assert "The run failed: can&#x27;t read x.jpg: gone" in page and "Photos" not in page
    assert "were left out: 2." in page and "confusions.json can&#x27;t be read" in page
    assert "nan" not in page.lower() and facts(page)["Best top-1"] == "75.00%"


def test_a_long_run_with_many_classes_stays_small_and_exact(tmp_path, out, monkeypatch):
    monkeypatch.setattr(history, "SAMPLED_BYTES", 2**19)
    names = [f"class {n}" for n in range(1000)]
    folder = make_run(tmp_path / "run", epochs=10, batches=1000, names=names, resumed_at=[4])
    run = read_folder(folder)
    assert 1000 < len(run.train) < 2000 and len(run.val) == 10
    assert sum(run.hosts[0].split) == pytest.approx(1000) and [one.epoch for one in run.restarts] == [4]
    page = report(out, folder)
    assert len(page) < 150_000 and "1,000 classes run in order from the top left, 10 to a cell" in page


@pytest.mark.parametrize(
    ("name", "value", "shown"),
    [
        ("data_train", "/home/ann/a, b/x.rec,/home/ann/y.rec", "x.rec, y.rec"),
        ("data_val", "C:\\Users\\ann\\val\\", "val"),
        ("model_prefix", "../ann/model", "model"),
        ("network", "/home/ann/nets.py:build", "nets.py:build"),
        ("network", "timm/resnet18", "timm/resnet18"),
        ("source", "s3://id:hunter2@bucket/x.rec?signature=a/b", "x.rec"),
        ("aws_secret_access_key", "hunter2", "(hidden)"),
        ("image_shape", [3, 8, 8], "3,8,8"),
    ],
)
def test_settings_keep_no_path_or_secret(name, value, shown):
    assert shareable({name: value}) == {name: shown}


def test_messages_keep_no_path():
    message = "No such file: '/home/ann/a b c d/x.rec', nor ~/data/y.rec; 3/4 were read"
    assert without_paths(message) == "No such file: 'x.rec', nor y.rec; 3/4 were read"


def test_bad_input_is_refused_with_a_remedy(tmp_path, out):
    folder, newer = make_run(tmp_path / "runs/one"), make_run(tmp_path / "newer")
    edit_json(newer / "summary.json", format_version=2)
    with open(tmp_path / "huge.log", "wb") as file:
        file.truncate(history.MAX_FILE_BYTES + 1)
    for arguments, words in [
        ([tmp_path / "missing"], "No such file"),
        ([tmp_path / "runs"], "Name the runs in it"),
        ([folder / "config.toml"], "no training lines"),
        ([newer], "newer Paceline"),
        ([tmp_path / "huge.log"], "over 4 GiB"),
        ([folder] * 11, "up to 10 runs"),
    ]:
        with pytest.raises(InputError, match=words):
            report(out, *arguments)
    assert not out.exists()
    paceline("report", folder, "-o", folder / "metrics.jsonl").refused("is not a report")
    assert report(out, folder) == report(out, folder)


def test_the_command_needs_no_torch(tmp_path):
    script = "import sys, paceline.cli as cli; cli.dispatch(sys.argv[1:]); assert 'torch' not in sys.modules"
    arguments = ["report", make_run(tmp_path / "run"), LOGS / "single.log", "--images"]
    result = Job([sys.executable, "-c", script, *arguments], cwd=tmp_path).finish().ok()
    assert result.out == "Wrote report.html\n" and "no pictures for single.log" in result.err
    assert len(rows((tmp_path / "report.html").read_text(encoding="utf-8"), "Results")) == 2
