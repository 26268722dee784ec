import re
import sys
from pathlib import Path

import pytest
import torch

from paceline.errors import InputError
from paceline.models import build_network, resolve_depth

SHAPE = (3, 8, 8)
SOURCE = """\
import torch
from torch import nn

def raises():
    return 1 / 0

def plain(num_classes):
    return nn.Sequential(nn.BatchNorm2d(3), nn.Flatten(), nn.Dropout(), nn.Linear(192, num_classes))

def lazy(num_classes):
    return nn.Sequential(nn.Flatten(), nn.LazyBatchNorm1d(), nn.LazyLinear(num_classes))

def deep(num_classes, num_layers=4):
    return recording(num_classes=num_classes, num_layers=num_layers)

def recording(**keywords):
    net = plain(keywords["num_classes"])
    net.keywords = keywords
    return net

def needs_width(width): ...

def nothing(): ...

def ten_classes():
    return plain(10)

def other_size():
    return nn.Linear(5, 5)

class Auxiliary(nn.Module):
    def forward(self, x):
        logits = torch.zeros(len(x), 7)
        return (logits, logits) if self.training else logits
"""


@pytest.fixture(autouse=True)
def user_folder(tmp_path, monkeypatch):
    (tmp_path / "my_nets.py").write_text(SOURCE)
    (tmp_path / "broken.py").write_text("\nimport not_installed_anywhere\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    yield
    sys.modules.pop("my_nets", None)


def build(name, num_layers=None, **options):
    return build_network(name, num_layers=num_layers, num_classes=7, image_shape=SHAPE, **options)


@pytest.mark.parametrize("source", ["my_nets", "my_nets.py"])
def test_function_gets_the_keywords_it_accepts(source):
    assert build(f"{source}:recording").keywords == {"num_classes": 7, "image_shape": SHAPE}
    assert build(f"{source}:recording", 3).keywords["num_layers"] == 3
    assert build(f"{source}:deep").keywords == {"num_classes": 7, "num_layers": 4}
    assert [resolve_depth(f"{source}:deep", depth, SHAPE) for depth in (None, 9)] == [4, 9]


def test_file_imports_its_neighbours_and_hides_no_module():
    Path("nets").mkdir()
    Path("my_nets.py").rename("nets/my_nets.py")
    Path("nets/random.py").write_text("from my_nets import plain\n")
    assert build("nets/random.py:plain")(torch.zeros(2, *SHAPE)).shape == (2, 7)
    assert hasattr(sys.modules["random"], "shuffle")


def test_trial_passes_leave_no_trace():
    torch.manual_seed(0)
    net = build("my_nets:plain")
    built = net.state_dict(), torch.get_rng_state()
    torch.manual_seed(0)
    expected = sys.modules["my_nets"].plain(7).state_dict(), torch.get_rng_state()
    torch.testing.assert_close(built, expected, rtol=0, atol=0)
    assert all(module.training for module in net.modules())


def test_initializer_reaches_lazy_layers():
    assert (build("my_nets:lazy", initializer="one")[-1].weight == 1).all()


def test_example_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "networks.md").read_text()
    Path("example.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    assert build("example.py:small", 2)(torch.zeros(2, *SHAPE)).shape == (2, 7)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:net", "No module named 'absent'"),
        ("absent.py:net", "can't import 'absent.py' .FileNotFoundError"),
        ("broken:net", r"not_installed_anywhere' at .*broken.py:2"),
        ("broken.py:net", r"not_installed_anywhere' at .*broken.py:2"),
        (":net", "can't import ''"),
        ("my_nets:plane", "no function 'plane'. Did you mean plain"),
        ("my_nets:needs_width", "missing a required argument: 'width'"),
        ("my_nets:raises", r"raised ZeroDivisionError: division by zero at .*my_nets.py:5"),
        ("my_nets:nothing", "returned NoneType"),
        ("my_nets:ten_classes", r"returns \(1, 10\).*7 classes"),
        ("my_nets:other_size", "fails in evaluation mode on --image-shape 3,8,8"),
        ("my_nets:Auxiliary", "returns a tuple in training mode"),
    ],
)
def test_bad_network(name, message):
    with pytest.raises(InputError, match=message):
        build(name)


def test_depth_is_refused_by_a_function_that_takes_none():
    with pytest.raises(InputError, match="takes no num_layers"):
        build("my_nets:plain", 3)
