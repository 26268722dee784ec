import json

import pytest
import torch
from helpers import FIXTURES

from paceline.config.load import from_command_line
from paceline.data.order import BatchPlan
from paceline.train.optimizers import build_optimizer
from paceline.train.schedule import Schedule, batches_per_update

SCHEDULES = json.loads((FIXTURES / "lr_schedule/expected.json").read_text())["cases"]
OPTIMIZERS = json.loads((FIXTURES / "optimizers/expected.json").read_text())


def settings(flags):
    return from_command_line(["--benchmark", "1", "--model-prefix", "p", *flags.split()])


def rates(flags, per_epoch=10):
    config = settings(flags)
    schedule = Schedule(config, per_epoch, batches_per_update(config, config.batch_size))
    return [schedule.rate(batch) for batch in range(1, config.num_epochs * per_epoch + 1)]


@pytest.mark.parametrize("case", SCHEDULES, ids=lambda case: case["flags"])
def test_mxnets_schedules(case):
    config = settings(case["flags"])
    per_epoch = BatchPlan((config.batch_size,) * case["workers"], 0).batches_in(config.num_examples)
    assert per_epoch == case["epoch_size"]
    done, expected = (config.load_epoch or 0) * per_epoch, case["lr"]
    if "fault" in case:
        # MXNet starts the curve again; a resumed run must go on along the unbroken one.
        expected = next(c for c in SCHEDULES if c["flags"].endswith("pow2"))["lr"][done:]
    assert [
        Schedule(config, per_epoch, 1).rate(done + update) for update in case["updates"]
    ] == pytest.approx(expected)


@pytest.mark.parametrize("name", ["cosine", "onecycle"])
def test_pytorchs_schedules(name):
    optimizer, schedulers = torch.optim.SGD([torch.zeros(1)], 0.4), torch.optim.lr_scheduler
    reference = (
        schedulers.CosineAnnealingLR(optimizer, 70)
        if name == "cosine"
        else schedulers.OneCycleLR(optimizer, 0.4, 70, cycle_momentum=False)
    )
    for rate in rates(f"--lr-schedule {name} --lr 0.4 --epochs 7"):
        assert rate == pytest.approx(reference.get_last_lr()[0])
        optimizer.step()
        reference.step()


def test_warm_up():
    assert rates("--epochs 3 --warmup-epochs 2", 2) == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.1, 0.1])
    assert rates("--epochs 6 --macrobatch-size 768", 1) == pytest.approx([0.2, 0.3, 0.4, 0.5, 0.6, 0.6])
    assert rates("--epochs 2 --macrobatch-size 768 --optimizer adam", 1) == [0.1, 0.1]
    assert rates("--epochs 1 --lr-schedule onecycle", 1)[0] > 0


@pytest.mark.parametrize(
    "case",
    [case for case in OPTIMIZERS["cases"] if case["params"].get("warmup_strategy") != "lars"],
    ids=lambda case: f"{case['optimizer']} {case['params']}",
)
def test_updates_agree_with_mxnet_at_a_constant_rate(case):
    params, k = case["params"], case["params"].get("batch_scale", 1)
    flags = f"--optimizer {case['optimizer']} --wd {params['wd']} --mom {params.get('momentum', 0.9)}"
    flags += f" --lr {case['lr_per_step'][0]}"
    if k > 1:
        flags += f" --macrobatch-size 256 --warmup-epochs 2 --warmup-strategy {params['warmup_strategy']}"
    net = torch.nn.ParameterDict({"weight": torch.tensor(OPTIMIZERS["initial_weights"])})
    optimizer, schedule = build_optimizer(net, settings(flags), 4), Schedule(settings(flags), 3, k)
    gradients = torch.tensor(OPTIMIZERS["gradients"]) * OPTIMIZERS["rescale_grad"]
    # When the rate changes, PyTorch's momentum follows at once and MXNet's doesn't.
    for batch in range(k, 5 if k == 1 else 3, k):
        net["weight"].grad = gradients[batch - k : batch].mean(0)
        optimizer.param_groups[0]["lr"] = schedule.rate(batch)
        optimizer.step()
        # The last element shows where Adam's epsilon stands, and there PyTorch differs.
        assert net["weight"].tolist()[:-1] == pytest.approx(
            case["weights_after_step"][batch - 1][:-1],
            abs=1e-3 if case["optimizer"] == "nag" and params["wd"] else 1e-5,
        )
