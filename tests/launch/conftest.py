import os

import netns
import pytest
from launch.support import make_network

SCHEDULER_PREFIXES = ("SLURM_", "PBS_", "SGE_", "PE_", "OMPI_", "PMI_")


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    """Each test launches from an empty folder, and from no allocation that the tests themselves run in."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    for name in [name for name in os.environ if name.startswith(SCHEDULER_PREFIXES)]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def net():
    """Two hosts and a head, for tests that leave them as they were."""
    with make_network(2) as network:
        yield network


@pytest.fixture
def new_net():
    """Makes hosts for a test that changes them."""
    made: list[netns.Network] = []

    def make(count, **options):
        made.append(make_network(count, **options))
        return made[-1]

    yield make
    for network in made:
        network.close()
