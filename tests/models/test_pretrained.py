import dataclasses
import shutil

import pytest
import torch
from helpers import FIXTURES
from standin_hub import RESNET, VIT, serving

from paceline.errors import InputError
from paceline.models.opening import open_model, read_card
from paceline.models.pretrained import build_for_tuning
from paceline.models.saved import save_model

RUN, PARAMS = str(FIXTURES / "format_1"), str(FIXTURES / "resnet20/resnet20-0001.params")


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    with serving(tmp_path / "hub", monkeypatch) as running:
        yield running


@pytest.mark.parametrize("name", [RUN, PARAMS, RESNET, VIT])
def test_only_the_head_is_new_and_only_for_other_classes(name):
    source, card = open_model(name)
    old, shape = source.state_dict(), card.preprocessing.image_shape
    net, fresh = build_for_tuning(name, card.class_names, shape, True)
    assert not fresh and net.training
    torch.testing.assert_close(net.state_dict(), old)

    # As many classes as before, so that no shape gives the head away.
    net, fresh = build_for_tuning(name, [f"new {n}" for n in card.class_names], shape, True)
    changed = {key for key, tensor in net.state_dict().items() if not torch.equal(tensor, old[key])}
    assert changed == fresh == set(list(dict(net.named_parameters()))[-2:])


@pytest.mark.parametrize(
    ("name", "shape"), [(RUN, (3, 16, 16)), (PARAMS, (3, 32, 32)), (RESNET, (1, 32, 32)), (VIT, (3, 64, 64))]
)
def test_a_tuned_model_opens_without_the_hub(name, shape, server, tmp_path):
    net, _ = build_for_tuning(name, ["a", "b"], shape, True)
    card = read_card(name)
    rules = dataclasses.replace(
        card.preprocessing, image_shape=shape, mean=(0,) * shape[0], std=(1,) * shape[0]
    )
    save_model(tmp_path / "m", net, dataclasses.replace(card, class_names=["a", "b"], preprocessing=rules))
    shutil.rmtree(tmp_path / "hub", ignore_errors=True)
    server.requests.clear()
    images = torch.randn(2, *shape)
    logits = open_model(str(tmp_path / "m"))[0](images)
    assert logits.shape == (2, 2) and torch.equal(logits, net.eval()(images))
    assert not server.requests


def test_other_ranks_build_the_same_network_without_any_file(server):
    for name, card in ((RESNET, None), ("on/another/host", read_card(RUN))):
        bare, fresh = build_for_tuning(name, ["a", "b"], (3, 16, 16), False, card=card)
        assert not any("safetensors" in request for request in server.requests)
        full, same = build_for_tuning(RUN if card else name, ["a", "b"], (3, 16, 16), True)
        assert fresh == same and not any(bare.load_state_dict(full.state_dict()))
        server.requests.clear()


def test_an_input_that_the_weights_dont_fit_is_refused():
    with pytest.raises(InputError, match="--image-shape"):
        build_for_tuning(RUN, ["a", "b"], (1, 16, 16), True)
