import json
import random
import statistics

import pytest
from report.support import LOGS, report

from paceline.errors import InputError
from paceline.report import history
from paceline.report.mxlog import read_log

SINGLE = (LOGS / "single.log").read_text()


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "train.log").write_bytes(text.encode(errors="surrogateescape"))
        return read_log(tmp_path / "train.log")

    return read


def worker_lines(accuracies, speed=100, first=0, store="dist_sync", reports=2):
    lines = [f"start with arguments Namespace(kv_store='{store}', load_epoch={first or None}, batch_size=4)"]
    for epoch, accuracy in enumerate(accuracies, first):
        lines += [
            f"Epoch[{epoch}] Batch [{n * 20}-{n * 20 + 20}]\tSpeed: {speed:.2f} samples/sec\taccuracy={accuracy:f}"
            for n in range(reports)
        ]
        lines += [f"Epoch[{epoch}] Time cost=2.000", f"Epoch[{epoch}] Validation-accuracy={accuracy:f}"]
    return lines


@pytest.mark.parametrize(("case", "workers"), [(0, 1), (3, 2)])
def test_the_figures_are_those_of_parse_log(case, workers):
    expected = json.loads((LOGS / "expected.json").read_text())["parse_log"][case]
    table = [list(map(float, line.strip("| ").split("|"))) for line in expected["stdout"].splitlines()[2:]]
    run, clock = read_log(LOGS / expected["args"][0]), 0
    for reading, (epoch, _, accuracy, seconds) in zip(run.val, table, strict=True):
        assert (reading.epoch, reading.top1) == pytest.approx((epoch, accuracy), abs=1e-6)
        assert reading.seconds - clock == pytest.approx(seconds, abs=0.05)
        clock = reading.seconds
    assert (run.status, run.workers, run.restart_count) == ("finished", workers, 0)
    assert run.settings["image_shape"] == "3,28,28"


def test_loss_and_learning_rate():
    run = read_log(LOGS / "single.log")
    assert (run.train[0].loss, run.val[-1].loss, run.val_top5) == (2.321948, 2.752679, 0.5)
    assert list(dict.fromkeys(run.rates)) == [
        (0, 0.05),
        (1, 0.05),
        (1, 5e-3),
        (2, 5e-3),
        (2, 5e-4),
        (3, 5e-4),
    ]
    # Its servers lowered the rate, and the workers' log doesn't show that.
    assert not read_log(LOGS / "dist_sync.log").rates


def test_any_merge_of_workers_gives_the_same_figures(read):
    prefixes = [
        "",
        "INFO:root:",
        "2018-03-01 10:00:00,123 Node[{}] ",
        "[1,{}]<stderr>:INFO:root:",
        "{}: ",
        "[box:{}] ",
    ]
    noise = ["", "[14:12:34] src/io/iter.cc:177: use 1 threads", "\udcff\udcfe 50%|##", "Epoch[3] Batch ["]
    for seed in range(150):
        rng = random.Random(seed)
        workers, epochs, prefix = rng.randint(1, 4), rng.randint(1, 4), rng.choice(prefixes)
        scores = [[rng.randrange(1000) / 1000 for _ in range(epochs)] for _ in range(workers)]
        speeds = [rng.randint(1, 999) for _ in range(workers)]
        queues = [
            [prefix.format(n) + line for line in worker_lines(scores[n], speeds[n])] for n in range(workers)
        ]
        is_live = rng.random() < 0.5
        lines = [queue.pop(0) for queue in queues] if is_live else []
        while queues := [queue for queue in queues if queue]:
            lines += [(rng.choice(queues) if is_live else queues[0]).pop(0), rng.choice(noise)]
        if rng.random() < 0.3:
            lines = [f"\x1b[32m{line}\x1b[0m" for line in lines]
        text = rng.choice(["\n", "\r\n"]).join(lines).replace("\t", rng.choice(["\t", "    "]))
        run = read(text.replace("[0-", "[").replace("[20-", "[") if rng.random() < 0.3 else text)
        assert (run.workers, run.restart_count, run.seconds) == (workers, 0, 2 * epochs), seed
        assert [one.top1 for one in run.val] == pytest.approx(
            list(map(statistics.mean, zip(*scores, strict=True)))
        )
        assert run.speed == pytest.approx(sum(speeds)), seed
        if "{}" in prefix:
            assert [host.speed for host in run.hosts] == pytest.approx(speeds), seed


def test_a_log_that_was_cut_anywhere_gives_no_wrong_figure(read):
    whole = read(SINGLE)
    for end in range(SINGLE.index("INFO:root:Epoch[1] Batch [2-4]"), len(SINGLE), 3):
        run = read(SINGLE[:end])
        assert [one.top1 for one in run.val] == [one.top1 for one in whole.val][: len(run.val)]
        for cut, full in zip(run.train + run.val, whole.train[: len(run.train)] + whole.val, strict=False):
            assert str(cut.loss) in ("nan", str(full.loss)) and str(cut.top1) in ("nan", str(full.top1))
        assert {rate for _, rate in run.rates} <= {rate for _, rate in whole.rates}


def test_a_mangled_log_is_shown_or_refused(tmp_path):
    words, shown = SINGLE.replace("=", "= ").split(" "), 0
    for seed in range(60):
        rng = random.Random(seed)
        odd = [
            "nan",
            "inf",
            "-inf",
            "0",
            "0.0",
            "1e999",
            "1e-320",
            "9" * 50,
            "",
            "\n",
            "Epoch[999999999]",
            "'",
            "(",
        ]
        mangled = [rng.choice(odd) if rng.random() < seed / 100 else word for word in words]
        (tmp_path / "x.log").write_text(" ".join(mangled).replace("= ", "="))
        try:
            shown += "<h1>x.log</h1>" in report(tmp_path / "out.html", tmp_path / "x.log")
        except InputError as error:
            assert "no training lines" in str(error)
    assert shown > 40


@pytest.mark.parametrize(("store", "workers"), [("device", 1), ("dist_sync", 1), ("dist_sync", 2)])
def test_a_resumed_run_replaces_the_epochs_that_it_repeats(read, store, workers):
    lines = worker_lines([0.1, 0.2, 0.3], store=store) + worker_lines([0.4, 0.5], first=2, store=store)
    run = read("".join(f"{line}\n" * workers for line in lines))
    assert [one.top1 for one in run.val] == [0.1, 0.2, 0.4, 0.5]
    assert (run.workers, [one[:2] for one in run.restarts]) == (workers, [(2, 4)])


def test_lines_that_ran_into_each_other_are_both_read(read):
    pairs = zip(worker_lines([0.1]), worker_lines([0.3]), strict=True)
    run = read("".join(f"INFO:root:{first}INFO:root:{second}\n\n" for first, second in pairs))
    assert (run.workers, run.speed, run.val[0].top1) == (2, 200, pytest.approx(0.2))


def test_a_long_log_is_sampled_alike_for_all_workers(read, monkeypatch):
    monkeypatch.setattr(history, "SAMPLED_BYTES", 2**16)
    run = read(
        "\n".join(worker_lines([0.1, 0.2], reports=2000) + worker_lines([0.3, 0.4], 300, reports=2000))
    )
    assert 200 < len(run.train) < 800 and (run.workers, run.epochs, run.speed) == (2, 2, pytest.approx(400))
