import time

import pytest
from helpers import make_folders, make_rec


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """24 images of three colours."""
    return make_folders(tmp_path_factory.mktemp("folders"))


@pytest.fixture(scope="session")
def rec(tmp_path_factory):
    """50 images of three colours, sorted by class."""
    return make_rec(
        tmp_path_factory.mktemp("rec") / "train.rec", sorted(n % 3 for n in range(50)), index=True
    )


@pytest.fixture
def train_here(tmp_path, monkeypatch):
    """`paceline train` within the test's own process, which saves importing torch. Returns the run folder."""
    from paceline.config.load import from_command_line
    from paceline.kv.placement import read_placement
    from paceline.train.run import Run
    from paceline.train.stopping import Stopping

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")

    def train(*arguments, out="run"):
        import torch

        torch.set_num_threads(1)
        config = from_command_line(["--gpus", "", "--out", str(out), *map(str, arguments)])
        Run(config, read_placement(), time.time(), Stopping()).execute([], lambda: False)
        return tmp_path / out

    return train
