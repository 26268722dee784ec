"""The manual's commands, on small data under the names that it uses, and its links.

Training takes one step in this process. A launcher only plans its job, and the command that it would start is
then run alone; tests/launch starts such jobs on real hosts.
"""

import re
import shlex
import shutil

import pytest
import standin_hub
from helpers import FIXTURES, TESTS, make_folders, make_rec, paceline, summary

from paceline import cli
from paceline.config.launch import LaunchOptions, split_command_line

ROOT = TESTS.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL = ["--gpus", "", "--max-steps", "1", "--batch-size", "2", "--gc-type", "none", "-n", "1", "-nr", "0"]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def commands(page):
    """The words after `paceline`, whatever starts it."""
    for line in "".join(blocks(page, "(?:sh|console)")).replace("\\\n", " ").splitlines():
        if found := re.search(rf"\bpaceline ((?:{'|'.join(cli.COMMANDS)})\b.*)", line):
            yield shlex.split(found[1].replace("timm/resnet18.a1_in1k", standin_hub.RESNET), comments=True)


@pytest.fixture
def home(tmp_path, train_here, monkeypatch):
    """What the manual takes its reader to have."""
    size = (32, 32)
    for name in ("photos", "train", "val", "more"):
        make_folders(tmp_path / name, 12, size=size, seed=len(name))
    make_folders(tmp_path / "ILSVRC/Data/CLS-LOC/train", 2, ["n00000001", "n00000002"], size)
    (flat := tmp_path / "ILSVRC/Data/CLS-LOC/val").mkdir()
    for path in (tmp_path / "a.jpg", tmp_path / "photo.jpg", flat / "v1.JPEG"):
        shutil.copy(tmp_path / "val/red/0.png", path)
    for name in ("train.rec", "val.rec"):
        make_rec(tmp_path / name, range(10), size, seed=len(name))
    shutil.copy(FIXTURES / "resnet20/resnet20-0001.params", "resnet-0090.params")
    shutil.copy(FIXTURES / "resnet20/resnet20-symbol.json", "resnet-symbol.json")
    shutil.copytree(ROOT / "examples", "examples")
    texts = {
        "hosts": "node0\nnode1\nnode2\nnode3\n",
        "run.toml": "data_train = 'train.rec'\n",
        "my_nets.py": blocks(ROOT / "docs/networks.md", "python")[0],
        "mxnet.log": "INFO:root:Epoch[0] Train-accuracy=0.5\nINFO:root:Epoch[0] Time cost=10.0\n",
        "LOC_val_solution.csv": "ImageId,PredictionString\nv1,n00000002 1 2 3 4\n",
        "LOC_synset_mapping.txt": "n00000001 tench\nn00000002 goldfish\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    with standin_hub.serving(tmp_path / "hub", monkeypatch):
        yield tmp_path


def have_runs(words, train_here, home):
    for run in {word for word in words if word.startswith("runs/") and not (home / word).exists()}:
        train_here("--data-train", "train", "--data-val", "val", "--network", "compact", *SMALL, out=run)


@pytest.mark.parametrize("page", [page for page in PAGES if list(commands(page))], ids=lambda page: page.name)
def test_the_commands_of(page, home, train_here):
    for number, words in enumerate(commands(page)):
        if words[0] == "launch":
            assert cli.dispatch(["launch", "--dry-run", *words[1:]]) == 0
            started = split_command_line(LaunchOptions, words[1:], "launch")[1]
            if started[0] != "paceline":
                continue
            words = started[1:]
        name, *flags = words
        if name == "train":
            out = flags[flags.index("--out") + 1] if "--out" in flags else f"run{number}"
            shutil.rmtree(out, ignore_errors=True)
            assert summary(train_here(*flags, *SMALL, out=out))["status"] == "finished", words
        elif name == "doctor":
            # The manual's hosts don't exist, so it examines this machine.
            paceline(name, *(flag for flag in flags if flag not in ("-H", "hosts")), cwd=home).ok()
        elif name == "bandwidth":
            paceline(*words, "--num-layers", 18, "--num-batches", 1, cwd=home).ok()
        else:
            have_runs(flags, train_here, home)
            if name in ("eval", "demo"):
                paceline(*words, cwd=home).ok()
            else:
                assert cli.dispatch(words) == 0, words


@pytest.mark.parametrize("name", ["using.md", "export.md"])
def test_the_python_of(name, home, train_here):
    have_runs(["runs/photos"], train_here, home)
    assert cli.dispatch(["export", "runs/photos", "--format", "torch"]) == 0
    exec(blocks(ROOT / "docs" / name, "python")[0], names := {})
    assert names["logits" if name == "export.md" else "probabilities"].shape[-1] == 3


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
                assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles], anchor
