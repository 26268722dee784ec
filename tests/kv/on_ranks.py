"""Checks that run on every rank of a real job: `python on_ranks.py NAME...`."""

import copy
import json
import os
import sys
from pathlib import Path

import psutil
import pytest
import torch
import torch.nn.functional as F

import paceline
from paceline.errors import InputError, LostContact

FIXTURES = Path(__file__).parents[1] / "fixtures"


def fixture(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def pulled(store, key, like):
    store.pull(key, out := torch.empty_like(torch.as_tensor(like)))
    return out


def same_everywhere(store, tensors):
    bits = [tensor.detach().cpu().contiguous().numpy().tobytes().hex() for tensor in tensors]
    return all(other == bits for other in store.group.gather(bits))


def mxnet_fixtures():
    case, store = fixture("kvstore_dist_sync"), paceline.kv.create("dist_sync")
    assert (store.num_workers, store.type) == (2, "dist_sync")
    assert bool(store.servers) == ("PACELINE_SPARE_SERVERS" in os.environ)
    store.init([0, 1, 2], list(map(torch.tensor, case["init_by_rank"][store.rank].values())))
    for key, value in case["pulled_after_init"].items():
        assert pulled(store, int(key), value).tolist() == value
    store.broadcast(
        "plain", torch.tensor(case["no_optimizer_init"]) * (1 - store.rank), out := torch.empty(4)
    )
    assert out.tolist() == case["no_optimizer_init"]
    for round in case["no_optimizer_rounds"]:
        halves = [torch.tensor(round["pushed_by_rank"][store.rank]) / 2 for _ in range(2)]
        store.pushpull("plain", halves)
        assert [half.tolist() for half in halves] == [round["pulled"]] * 2
    optimizer = store.set_optimizer("sgd", lr=0.1, momentum=0.9, weight_decay=0.01, rescale_grad=0.125)
    for step in case["steps"]:
        store.push(step["key"], torch.tensor(step["pushed_by_rank"][store.rank]))
        torch.testing.assert_close(pulled(store, step["key"], step["pulled"]), torch.tensor(step["pulled"]))
    optimizer.param_groups[0]["lr"] = 0
    store.push(step["key"], torch.tensor(step["pushed_by_rank"][store.rank]))
    torch.testing.assert_close(pulled(store, step["key"], step["pulled"]), torch.tensor(step["pulled"]))

    case, store = fixture("compression_2bit"), paceline.kv.create("dist")
    store.set_gradient_compression({"type": "2bit", "threshold": case["threshold"]})
    store.init(0, torch.full([19], case["init"]))
    assert pulled(store, 0, torch.empty(19)).tolist() == case["pulled_after_init"]
    for push in case["pushes"]:
        store.pushpull(0, value := torch.tensor(push["input_by_rank"][store.rank]))
        assert value.tolist() == push["pulled_sum"]


def bad_calls():
    store = paceline.kv.create("dist")
    store.init("w", torch.tensor([2**40, 1]))
    store.init("v", torch.zeros(2))
    for call, words in [
        (lambda: store.pull("x", torch.zeros(2)), "key 'x' is unknown"),
        (lambda: store.push("x" if store.rank else "v", torch.zeros(2)), "key 'x' is unknown"),
        (lambda: store.init("w", torch.tensor([0, 0])), "key 'w' is already initialised"),
        (lambda: store.init(5, torch.zeros(2 + store.rank)), "shape of key 5"),
        (lambda: store.push("v", torch.zeros(2 + store.rank)), r"key 'v' has the shape \(2,\), not \(3,\)"),
        (lambda: store.push("wv"[store.rank], torch.tensor([1, 1])), "different keys"),
        (lambda: store.set_gradient_compression({"type": "2bit"}), "before the first init"),
        (lambda: paceline.kv.create("local"), "works within one worker"),
        (lambda: paceline.kv.create("dist_snyc"), "Did you mean dist_sync"),
    ]:
        with pytest.raises(InputError, match=words):
            call()
    store.pushpull("w", value := torch.tensor([2**40, 1]))
    assert value.tolist() == [2**41, 2]


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(torch.nn.Linear(300, 300), torch.nn.Tanh(), torch.nn.Linear(300, 60))
        self.unused = torch.nn.Linear(20, 20)

    def forward(self, x):
        return self.body(x)


def problem(rank):
    device = os.environ.get("TEST_DEVICE", "cpu")
    torch.manual_seed(0)
    x = torch.randn(64, 300)
    torch.manual_seed(rank)
    return Net().to(device), x.to(device), x[:, :40].argmax(1).to(device)


def any_passes_give_the_mean_gradient():
    store = paceline.kv.create("dist")
    net, x, y = problem(store.rank)
    trainer = paceline.Trainer(net, torch.optim.SGD(net.parameters(), 0.1, 0.9, weight_decay=0.1), store)
    reference = problem(0)[0]
    plain = torch.optim.SGD(reference.parameters(), 0.1, 0.9, weight_decay=0.1)
    # For each step, the sizes of the passes on rank 0 and on the others.
    for first, other in [([5], [9]), ([3, 4], [2]), ([1], [2, 3, 4]), ([], [6]), ([7, 1], [3, 3]), ([2], [])]:
        sizes = [first] + [other] * (store.num_workers - 1)
        at = sum(map(sum, sizes[: store.rank]))
        trainer.model(x)
        for size in sizes[store.rank]:
            F.cross_entropy(trainer.model(x[at : at + size]), y[at : at + size]).backward()
            at += size
        trainer.reduce_gradients()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        trainer.step()
        assert all(parameter.grad is None for parameter in net.parameters())

        total = sum(map(sum, sizes))
        plain.zero_grad()
        F.cross_entropy(reference(x[:total]), y[:total]).backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 1.0)
        plain.step()
        torch.testing.assert_close(net.state_dict(), reference.state_dict())
    assert same_everywhere(store, net.parameters())

    # Rank 0's last step had one pass and the others' none, so all expect one.
    F.cross_entropy(trainer.model(x), y).backward()
    torch.nn.utils.clip_grad_norm_(net.parameters(), 1e-3)
    with pytest.raises(RuntimeError, match="reduce_gradients"):
        trainer.step()


def every_codec_learns_through_an_overflow():
    has_servers = "PACELINE_SPARE_SERVERS" in os.environ
    cases = [
        {"type": name} for name in ["none", "fp16", "bf16", "2bit", "auto"] + ["powersgd"] * (not has_servers)
    ]
    traffic = {}
    for settings in [*cases, {"type": "2bit", "threshold": 0.5}]:
        store = paceline.kv.create("dist")
        store.set_gradient_compression(settings)
        net, x, y = problem(store.rank)
        said = []
        dtype = torch.float16 if "threshold" in settings or x.is_cuda else torch.float32
        trainer = paceline.Trainer(
            net, torch.optim.Adam(net.parameters(), 2e-3), store, dtype=dtype, say=said.append
        )
        before = copy.copy(trainer.engine.traffic)
        for step in range(40):
            for part in torch.arange(store.rank, 64, store.num_workers).chunk(2):
                spoil = float("inf") if (step, store.rank) == (3, 1) else 1
                trainer.backward(F.cross_entropy(trainer.model(x[part]).float(), y[part]) * spoil)
            trainer.step()
        assert same_everywhere(store, net.parameters()), settings
        assert trainer.guard.skipped == 1 and F.cross_entropy(net(x), y) < 0.2, settings
        assert len(said) == (settings["type"] == "auto") and all(
            "Compression: chose" in line for line in said
        )
        traffic.setdefault(settings["type"], trainer.engine.traffic.sent - before.sent)
    assert traffic["none"] / traffic["fp16"] == pytest.approx(2, rel=0.05)
    assert traffic["none"] / traffic["2bit"] > 11 and traffic["none"] / traffic.get("powersgd", 1) > 11


def asynchronous_keys():
    store = paceline.kv.create("dist_async", num_servers=3)
    assert len(store.servers.endpoints) == 3
    store.init("big", torch.arange(100_000.0) * (1 - store.rank))
    with pytest.raises(InputError, match="set_optimizer"):
        store.push("big", torch.ones(100_000))
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    store.set_optimizer(optimizer)
    if store.rank == 0:
        # No other rank has pushed, and none needs to.
        store.pushpull("big", torch.ones(100_000), out := torch.empty(100_000))
        assert torch.equal(out, torch.arange(100_000.0) - 1)
    store.barrier()
    optimizer.param_groups[0]["lr"] = 2
    store.push("big", torch.ones(100_000))
    store.barrier()
    assert torch.equal(pulled(store, "big", torch.empty(100_000)), torch.arange(100_000.0) - 5)
    with pytest.raises(InputError, match="powersgd"):
        paceline.kv.create("dist_async", 3).set_gradient_compression({"type": "powersgd"})


def asynchronous_trainer():
    for codec in ("none", "fp16", "2bit"):
        store = paceline.kv.create("dist_async", 3)
        store.set_gradient_compression({"type": codec})
        net, x, y = problem(store.rank)
        trainer = paceline.Trainer(net, torch.optim.Adam(net.parameters(), 2e-3), store)
        trainer.engine.max_staleness = 20

        def steps(count, trainer=trainer, x=x, y=y):
            for _ in range(count):
                F.cross_entropy(trainer.model(x), y).backward()
                trainer.step()

        steps(30 * (store.rank == 0))
        store.barrier()
        # Rank 1's first gradient is now 30 updates old. Its reply brings it up to date.
        steps(3 * (store.rank == 1))
        counts = trainer.engine.take_staleness()
        assert counts["dropped"] * 2 == counts["pushes"] * store.rank and counts["worst"] == 0
        assert F.cross_entropy(net(x), y) < 0.2
        trainer.synchronize()
        assert same_everywhere(store, net.parameters())


def a_dead_server_is_named():
    store = paceline.kv.create("dist_async", 3)
    store.init("k", torch.zeros(100_000))
    store.barrier()
    if store.rank == 1:
        [server] = [
            p for p in psutil.Process().children(recursive=True) if "paceline.kv.server" in p.cmdline()
        ]
        server.kill()
        psutil.wait_procs([server])
    store.barrier()
    with pytest.raises(LostContact, match="server 1 on"):
        store.pull("k", torch.zeros(100_000))


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
        print(name, "passed", flush=True)
