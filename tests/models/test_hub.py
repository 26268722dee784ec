import sys
import time

import pytest
from helpers import Job
from standin_hub import RESNET, serving

from paceline.errors import InputError
from paceline.models import hub


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serving(tmp_path / "hub", monkeypatch) as running:
        yield running


def test_weights_are_fetched_once_under_any_spelling_of_their_name(server):
    hub.fetch(RESNET)
    assert sum(request.startswith("GET /timm") for request in server.requests) == 1
    server.requests.clear()
    names = [RESNET, "test_resnet.r160_in1k", "test_resnet", "timm/test_resnet"]
    assert len({hub.weights_file(name) for name in names}) == 1
    script = f"import sys; from paceline.models import hub; print(hub.is_available('{RESNET}'), 'torch' in sys.modules)"
    assert Job([sys.executable, "-c", script]).finish().ok().out == "True False\n"
    assert not server.requests


def test_paths_and_typos_never_reach_the_hub(server, tmp_path):
    for path in ("runs/private", "model.safetensors", "net-0001.params"):
        hub.fetch(path)
        assert not hub.is_available(path)
    assert hub.is_available(str(tmp_path))
    for typo in ("resnet18.a1_in1", "timm/resnet18x", "a b", ""):
        with pytest.raises(InputError, match="timm has no weights of that name"):
            hub.fetch(typo)
    with pytest.raises(InputError, match=r"Did you mean resnet18\.a1_in1k"):
        hub.fetch("resnet18.a1_in1")
    assert not server.requests


def test_pickled_weights_are_not_asked_for(server):
    with pytest.raises(InputError, match="404"):
        hub.fetch("resnet18.a1_in1k")
    files = {request.rpartition("/")[2] for request in server.requests if "/resolve/" in request}
    assert files == {"config.json", "model.safetensors"}


@pytest.mark.parametrize("failure", ["silent", "refusing"])
def test_an_offline_node_fails_at_once_with_the_remedy(server, monkeypatch, failure):
    monkeypatch.setattr(hub, "ANSWER_SECONDS", 0.3)
    hub.tagged(RESNET)
    if failure == "silent":
        server.answering.clear()
    else:
        server.shutdown()
        server.socket.close()
    start = time.monotonic()
    with pytest.raises(InputError, match=f"hf download {RESNET} model.safetensors.*HF_HUB_CACHE"):
        hub.fetch(RESNET)
    assert not hub.is_available(RESNET)
    assert time.monotonic() - start < 5
