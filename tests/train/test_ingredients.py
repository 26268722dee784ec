"""The fast recipe's ingredients, each as a flag of its own."""

import dataclasses

import nets
import pytest
import torch
import torch.nn.functional as F
from helpers import NETS, NO_AUGMENTATION, summary, weights
from torch import nn

from paceline.config.train import TrainConfig
from paceline.errors import InputError
from paceline.models.opening import open_model
from paceline.models.saved import read_tensors
from paceline.train import batchwise, muon
from paceline.train.optimizers import build_optimizer


@pytest.mark.parametrize("shape", [(16, 144), (144, 16), (256, 1024), (130, 900)])
@pytest.mark.parametrize(
    ("size", "dtype"), [(1e-9, torch.float32), (1e-9, torch.bfloat16), (1e6, torch.float32)]
)
def test_muons_step_is_orthogonal_and_keeps_the_direction(shape, size, dtype):
    torch.manual_seed(0)
    matrices = torch.randn(2, *shape) * size
    steps = muon.orthogonalise(matrices, torch.tensor([1.0, 3.0]), dtype).float()
    for step, matrix, scale in zip(steps, matrices, (1, 3), strict=True):
        block = step[: len(step) // 2] if min(shape) > muon.BLOCK_ROWS else step
        values = torch.linalg.svdvals(block) / scale
        assert values.min() > 0.6 and values.max() < 1.3
        assert F.cosine_similarity(step.flatten(), matrix.flatten() / size, dim=0) > 0.9


@pytest.mark.parametrize("rank", [1, 4])
def test_rounding_does_not_blow_up_a_gradient_of_low_rank(rank):
    torch.manual_seed(0)
    matrices = torch.randn(20, 128, rank) @ torch.randn(20, rank, 600)
    steps = muon.orthogonalise(matrices, torch.ones(20), torch.bfloat16).float()
    assert torch.linalg.svdvals(steps).max() < 1.5


def test_muon_of_nothing_is_nothing():
    assert not muon.orthogonalise(torch.zeros(1, 8, 20), torch.ones(1)).any()


def muon_for(layout=torch.contiguous_format):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, groups=8), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 1)]
    net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 3)).to(memory_format=layout)
    return net, build_optimizer(net, TrainConfig(optimizer="muon", lr=0.05), 4)


def take_steps(net, optimizer, count, spoil=1.0):
    for seed in range(count):
        optimizer.zero_grad()
        images = torch.randn(4, 3, 6, 6, generator=torch.Generator().manual_seed(seed))
        (F.cross_entropy(net(images), torch.arange(4) % 3) * spoil).backward()
        optimizer.step()


def test_muon_takes_the_hidden_matrices_in_any_layout():
    (net, optimizer), (other, others) = muon_for(), muon_for(torch.channels_last)
    (matrices,) = (group["params"] for group in optimizer.param_groups if group["orthogonal"])
    assert list(map(id, matrices)) == [id(net[n].weight) for n in (0, 2, 3)]
    first = net[0].weight.norm().item()
    take_steps(net, optimizer, 20)
    take_steps(other, others, 20)
    torch.testing.assert_close(net.state_dict(), other.state_dict(), atol=1e-3, rtol=0)
    assert net[0].weight.norm() < 1.06 * first


def test_muon_moves_weights_that_start_at_zero():
    net, optimizer = muon_for()
    nn.init.zeros_(net[3].weight)
    take_steps(net, optimizer, 3)
    assert net[3].weight.norm() > 0.01


def test_a_step_that_the_device_skips_leaves_no_trace():
    (net, optimizer), (other, others) = muon_for(), muon_for()
    take_steps(net, optimizer, 2)
    take_steps(other, others, 2)
    optimizer.found_inf = torch.tensor(1.0)
    take_steps(net, optimizer, 1, spoil=float("nan"))
    optimizer.found_inf = torch.tensor(0.0)
    take_steps(net, optimizer, 2)
    take_steps(other, others, 2)
    torch.testing.assert_close(net.state_dict(), other.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("alphas", [{"mixup": 1.0}, {"cutmix": 1.0}, {"mixup": 0.2, "cutmix": 5.0}])
def test_labels_are_mixed_as_the_pixels_are(alphas):
    config, labels, shares = TrainConfig(**alphas), torch.arange(3), set()
    # Each image is bright in its own label's channel alone.
    images = torch.eye(3)[:, :, None, None].expand(3, 3, 9, 14).clone()
    logits = torch.randn(3, 3)
    for seed in range(50):
        mixed, own = batchwise.mix(images, config, seed)
        expected = F.cross_entropy(logits, mixed.mean((2, 3)), label_smoothing=0.1)
        torch.testing.assert_close(batchwise.mixed_loss(logits, labels, own, 0.1), expected)
        assert torch.equal(mixed, batchwise.mix(images, config, seed)[0])
        shares.add(own)
    assert min(shares) >= 0.5 and len(shares) > 10 and images.sum() == 3 * 9 * 14


def test_sizes_keep_the_shape():
    config = TrainConfig(start_size=112)
    assert [height for height, _ in batchwise.sizes(config)] == [112, 144, 192, 224]
    wide = dataclasses.replace(config, image_shape=(3, 32, 64), start_size=16)
    assert batchwise.sizes(wide) == [(16, 32), (20, 40), (28, 56), (32, 64)]


def test_the_image_grows_through_the_run(rec, train_here):
    seen = []

    def note(module, inputs):
        if isinstance(module, nn.Conv2d) and torch.is_grad_enabled() and inputs[0].any():
            seen.append(inputs[0].shape[2])

    with nn.modules.module.register_module_forward_pre_hook(note):
        flags = ["--network", f"{NETS}:plain", "--image-shape", "3,24,24", "--batch-size", 25, "--epochs", 4]
        train_here("--data-train", rec, *flags, "--start-size", 12)
    assert seen == [12, 12, 16, 16, 20, 20, 24, 24]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--network mlp --start-size 8", "Raise --start-size"),
        ("--start-size 12", "under the input's short side"),
        ("--kv-store dist_async --clip-grad 1", "no --clip-grad"),
        ("--kv-store dist_async --weight-average 0.9", "no --weight-average"),
        ("--adam-lr 0.1", "unless --optimizer is muon"),
        ("--recipe fast --kv-store dist_async --adam-lr 0.1", "unless --optimizer is muon"),
        ("--randaugment-ops 3", "without --randaugment"),
        ("--pretrained resnet18 --num-layers 18", "beside --pretrained"),
    ],
)
def test_refusals(rec, train_here, flags, words):
    with pytest.raises(InputError, match=words):
        train_here("--data-train", rec, *flags.split())


def test_clipping_sets_the_length_of_the_step(rec, train_here):
    flags = ["--data-train", rec, "--network", f"{NETS}:plain", "--max-steps", 1, "--wd", 0]
    before = weights(train_here(*flags, "--lr", 0, out="before"))
    after = weights(train_here(*flags, "--lr", 2, "--clip-grad", 0.01, out="after"))
    step = torch.cat([(after[name] - before[name]).flatten() for name in before])
    assert step.norm().item() == pytest.approx(0.02, rel=1e-3)


def test_the_average_is_what_is_validated_and_saved(rec, train_here, tmp_path):
    flags = ["--data-train", rec, "--data-val", rec, "--network", f"{NETS}:normed", "--epochs", 14]
    train_here(*flags, "--model-prefix", "steps/net", out="plain")
    steps = [read_tensors(path)[0] for path in sorted((tmp_path / "steps").iterdir())]
    run = train_here(*flags, "--weight-average", 0.5, "--model-prefix", "means/net", out="averaged")
    for name in ("0.weight", "1.running_mean"):
        mean = steps[0][name]
        for count, step in enumerate(steps[1:], 2):
            mean = mean.lerp(step[name], max(0.5, 9 / (8 + count)))
        torch.testing.assert_close(weights(run)[name], mean)
        assert not torch.allclose(mean, steps[-1][name])
    checkpoint, _ = open_model(str(tmp_path / "means/net-0014.safetensors"), network=f"{NETS}:normed")
    torch.testing.assert_close(checkpoint.state_dict(), weights(run))


@pytest.mark.parametrize("more", ["--mirror-eval", "--weight-average 0.9 --label-smoothing 0.3 --mixup 1"])
def test_the_validation_figure_is_the_saved_models_plain_loss(rec, train_here, more):
    from paceline.data.formats import open_source

    flags = ["--data-train", rec, "--data-val", rec, "--network", f"{NETS}:plain", *NO_AUGMENTATION]
    run = train_here(*flags, "--epochs", 12, *more.split())
    rules, source = open_model(str(run), network=f"{NETS}:plain")[1].preprocessing, open_source(str(rec))
    pixels = torch.empty(50, 12, 12, 3, dtype=torch.uint8)
    for index in range(50):
        rules.render(source.picture(index), pixels[index].numpy())
    images = ((pixels - torch.tensor(rules.mean)) / torch.tensor(rules.std)).permute(0, 3, 1, 2)
    (net := nets.plain(3)).load_state_dict(weights(run))
    logits = (net(images) + net(images.flip(3))) / 2 if "mirror" in more else net(images)
    assert rules.mirrored == ("mirror" in more)
    loss = F.cross_entropy(logits, torch.tensor(source.labels).long())
    assert summary(run)["val_loss"] == pytest.approx(loss.item(), rel=1e-5)
