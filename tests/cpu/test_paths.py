"""The CPU's kernels, against torch's own operations in float64."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import paceline
from paceline import cpu
from paceline.cpu import jit, machine, paths, thin
from paceline.models import build_network

pytestmark = pytest.mark.skipif(not machine.lanes(), reason="the kernels aren't used on this platform")
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    """Small tensors take the kernels too. Gives the names of those that have run."""
    monkeypatch.setattr(paths, "LEAST_VALUES", 1)
    monkeypatch.setattr(paths, "LEAST_TILES", 1)
    names, original = set(), jit._compile
    monkeypatch.setattr(
        jit, "_compile", lambda body, *rest: names.add(body.__name__) or original(body, *rest)
    )
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield names
    torch.set_num_threads(threads)


@pytest.fixture(params=[8, 16])
def lanes(request, monkeypatch):
    """An AVX-512 processor also runs the code for AVX2."""
    if request.param > machine.lanes():
        pytest.skip("needs AVX-512")
    monkeypatch.setattr(
        torch.backends.cpu, "get_cpu_capability", lambda: "AVX2" if request.param == 8 else "AVX512"
    )
    machine.lanes.cache_clear()
    yield
    monkeypatch.undo()
    machine.lanes.cache_clear()


def results(net, x, context, dtype=None):
    x = x.clone().requires_grad_()
    with context, torch.autocast("cpu", dtype, enabled=bool(dtype)):
        y = net(x)
    weights = torch.arange(y.numel()).view(y.shape).sin().to(y)
    gradients = torch.autograd.grad((y * weights).sum(), [x, *net.parameters()])
    return [y, *gradients, *(buffer.clone() for buffer in net.buffers())]


def require_close(found, exact, tolerance):
    for own, other in zip(found, exact, strict=True):
        assert own.shape == other.shape
        assert (own.double() - other).norm() <= tolerance * other.double().norm() + 1e-4


def compare(net, x, tolerance=1e-5, dtype=None):
    """Twice, since the second call expects the ReLUs of the first."""
    exact, context = copy.deepcopy(net).double(), cpu.fast_paths(CPU)
    x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
    for _ in range(2):
        require_close(
            results(net, x, context, dtype), results(exact, x.double(), torch.enable_grad()), tolerance
        )


def norm(channels):
    layer = nn.BatchNorm2d(channels)
    nn.init.normal_(layer.weight, 0, 3)
    nn.init.normal_(layer.bias)
    return layer


@pytest.mark.parametrize(("inputs", "outputs"), [(16, 16), (48, 32), (64, 80), (256, 128)])
def test_convolution(inputs, outputs, lanes, compiled):
    draw = random.Random(inputs)
    for threads, count in [(1, 1), (2, 7), (3, 40), (5, 2)]:
        torch.set_num_threads(threads)
        shape = (count, inputs, draw.choice([3, 4, 7, 8, 11]), draw.choice([3, 4, 10, 15]))
        compiled.clear()
        compare(nn.Conv2d(inputs, outputs, 3, padding=1, bias=count == 7), torch.randn(shape))
        assert {"_convolve", "_correlate"} <= compiled


@pytest.mark.parametrize(
    "after", [nn.Identity(), nn.ReLU(), nn.ReLU(True), nn.ReLU6(), nn.ReLU6(True), nn.SiLU(True)]
)
def test_batch_norm(after, lanes, compiled):
    for threads, shape in [(1, (4, 3, 8, 8)), (2, (2, 24, 5, 7)), (3, (3, 160, 7, 7)), (5, (2, 16, 1, 2))]:
        torch.set_num_threads(threads)
        compiled.clear()
        net, x = nn.Sequential(norm(shape[1]), after), torch.randn(shape) * 2 + 1
        compare(net, x)
        assert "_differentiate" in compiled
        with torch.no_grad():
            exact = net.eval()(x)
            with cpu.fast_paths(CPU):
                require_close([net(x.contiguous(memory_format=torch.channels_last))], [exact], 1e-6)


def test_variance_is_exact_far_from_zero():
    compare(norm(16), torch.randn(64, 16, 16, 16) + 1000, 2e-4)


@pytest.mark.parametrize("window", [(3, 2, 1), (2, 2, 0), (3, 1, 1), (3, 2, 0), (2, 1, 1)])
def test_pooling_breaks_ties_as_torch_does(window, lanes, compiled):
    for shape in [(2, 16, 8, 8), (3, 32, 7, 10), (1, 16, 3, 3)]:
        compare(nn.MaxPool2d(*window), torch.randint(-3, 1, shape).float(), 1e-6)
    assert {"_pool", "_unpool"} <= compiled


def test_linear_layers():
    for shape in [(32, 40), (4, 9, 40), (2, 3, 5, 40), (40,)]:
        compare(nn.Linear(40, 24), torch.randn(shape))


def test_bfloat16(compiled):
    compare(
        nn.Sequential(nn.Conv2d(16, 32, 3, padding=1, bias=False), norm(32)),
        torch.randn(8, 16, 9, 8),
        0.02,
        torch.bfloat16,
    )
    assert "_differentiate" in compiled


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spoiler", [math.nan, math.inf])
def test_an_overflow_is_passed_on(dtype, spoiler):
    x = torch.randn(2, 16, 8, 8).to(dtype, memory_format=torch.channels_last)
    x[1, 3, 4, 4] = spoiler
    for net in (nn.Conv2d(16, 16, 3, padding=1), nn.Sequential(norm(16), nn.ReLU(True)), nn.MaxPool2d(2)):
        assert (
            not results(net, x, cpu.fast_paths(CPU), dtype if dtype != torch.float32 else None)[0]
            .isfinite()
            .all()
        )


class Habits(nn.Module):
    """What people write after a batch norm. Each call takes the next habit."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.calls = nn.Conv2d(16, 16, 3, padding=1, bias=False), norm(16), 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 7:
            return checkpoint(lambda x: self.norm(self.conv(x)).relu_(), x, use_reentrant=False)
        y = self.norm(self.conv(x))
        match self.calls:
            case 2:
                return (y + 1) * y.relu_()
            case 4:
                return F.relu(y) + y
            case 6:
                z = y * 2
                z.view(len(z), -1).add_(1)
                return z.view(len(z), -1) + y[:, :].view(len(z), -1)
            case 9:
                return y
        y.relu_()
        return y


def test_a_relu_is_fused_only_where_it_is_all_that_follows():
    net, context, x = Habits(), cpu.fast_paths(CPU), torch.randn(4, 16, 8, 8)
    exact = copy.deepcopy(net).double()
    for _ in range(9):
        require_close(results(net, x, context), results(exact, x.double(), torch.enable_grad()), 1e-5)
    assert net.calls == 9


def test_gradients_of_gradients():
    net = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, bias=False), norm(16), nn.ReLU(True), nn.MaxPool2d(2))
    x = torch.randn(4, 16, 8, 8)

    def penalty(net, x, context):
        with context:
            y = net(x := x.clone().requires_grad_())
        [slope] = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(net.parameters()))

    exact = penalty(copy.deepcopy(net).double(), x.double(), torch.enable_grad())
    require_close(penalty(net, x, cpu.fast_paths(CPU)), exact, 1e-4)


@pytest.mark.parametrize("name", ["resnet", "resnet18"])
def test_whole_networks_through_the_trainer(name, compiled):
    net = build_network(
        name, num_layers=18 if name == "resnet" else None, num_classes=5, image_shape=(3, 64, 64)
    )
    exact, x, labels = copy.deepcopy(net.train()).double(), torch.randn(4, 3, 64, 64), torch.arange(4)
    trainer = paceline.Trainer(net, torch.optim.SGD(net.parameters(), 0.1), "local")
    F.cross_entropy(trainer.model(x), labels).backward()
    F.cross_entropy(exact(x.double()), labels).backward()
    found, expected = ([torch.cat([p.grad.flatten() for p in own.parameters()])] for own in (net, exact))
    # A value that rounds to the other side of a ReLU's corner accounts for most of the difference.
    require_close(found, expected, 5e-3)
    assert {"_correlate", "_differentiate", "_unpool"} <= compiled
    assert all(parameter.is_contiguous() for parameter in net.parameters())


def test_the_kernels_can_be_turned_off(monkeypatch, compiled):
    monkeypatch.setenv("PACELINE_CPU_KERNELS", "0")
    compare(nn.Conv2d(16, 16, 3, padding=1), torch.randn(2, 16, 8, 8))
    assert not compiled


@pytest.mark.parametrize(
    ("rows", "columns", "rank"), [(8, 48, 4), (20, 16, 1), (7, 16, 4), (8, 20, 2), (8, 32, 9)]
)
def test_thin_products(rows, columns, rank, lanes):
    torch.set_num_threads(3)
    total, addend, right, left = map(
        torch.randn, [(rows, columns), (rows, columns), (rank, columns), (rank, rows)]
    )
    both = (total + addend).double()
    require_close([thin.add_and_project(total, addend, right), total], [both @ right.double().T, both], 1e-6)
    thin.take_out(total, left, right)
    thin.expand(addend, left, right)
    exact = left.double() @ both
    require_close(
        [right, addend, total], [exact, left.double().T @ exact, both - left.double().T @ exact], 1e-6
    )
