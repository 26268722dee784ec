import copy

import pytest
import torch

from paceline.config.train import TrainConfig
from paceline.models import build_network
from paceline.train import hardware
from paceline.train.compiling import Compiled


@pytest.mark.parametrize("exchanges", [False, True])
def test_stages_hand_over_their_gradients_one_after_another(exchanges, monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    graphs, original = [], torch.compile

    def backend(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, **_: original(function, backend=backend, dynamic=False)
    )
    torch.compiler.reset()
    net = build_network("resnet", num_layers=8, num_classes=3, image_shape=(3, 16, 16)).train()
    eager, call, x = copy.deepcopy(net), Compiled(net, exchanges, True), torch.randn(4, 3, 16, 16)
    for batch in (x, x[:3], x):
        call(batch, batch).square().sum().backward()
        eager(batch).square().sum().backward()
    net.eval()
    call(x, x)
    assert len(graphs) == (3 if exchanges else 1)
    torch.testing.assert_close([p.grad for p in net.parameters()], [p.grad for p in eager.parameters()])
    assert not any("forward" in vars(module) for module in net.modules())


def test_only_a_long_run_on_a_gpu_compiles_by_itself(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(hardware, "can_compile", lambda _: True)
    monkeypatch.setattr(hardware.importlib.util, "find_spec", lambda _: object())

    def compiles(device, ranks=1, **settings):
        return hardware.repays_compiling(TrainConfig(**settings), torch.device(device), 5005 // ranks, ranks)

    assert compiles("cuda", num_epochs=1)
    assert not compiles("cuda", ranks=8, num_epochs=1)
    assert not compiles("cuda", max_steps=100)
    assert not compiles("cuda", monitor=1)
    assert not compiles("cpu")
