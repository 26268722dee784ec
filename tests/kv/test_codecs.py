import json

import pytest
import torch
from helpers import FIXTURES

from paceline.kv.codecs import BLOCK, Compression, Sender, padded
from paceline.kv.powersgd import LowRankSum
from paceline.kv.remote import cut_for_servers
from paceline.kv.wire import MAX_PIECE


def sender(length, *settings):
    return Sender(Compression(*settings).codecs(torch.float32)[0], torch.zeros(length))


def through(stream, values):
    rows, out = stream.encode(values.clone()), torch.empty_like(values)
    stream.codec.decode(rows, out.view(-1, BLOCK))
    return rows, out


def awkward(seed, blocks=140):
    """Blocks of very different scales, tails and sparsity."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(blocks, BLOCK, generator=generator) ** (1 + 2 * (seed % 3))
    values *= torch.rand(blocks, BLOCK, generator=generator) < torch.linspace(0, 1, blocks)[:, None] ** 3
    return (values * 10 ** torch.empty(blocks, 1).uniform_(-8, 4, generator=generator)).flatten()


@pytest.mark.parametrize("rank", [0, 1])
def test_threshold_rule_is_mxnets(rank):
    fixture = json.loads((FIXTURES / "compression_2bit/expected.json").read_text())
    stream = sender(BLOCK, "2bit", fixture["threshold"])
    for push in fixture["pushes"]:
        values = torch.zeros(BLOCK)
        values[:19] = torch.tensor(push["input_by_rank"][rank])
        rows, out = through(stream, values)
        assert out[:19].tolist() == push["output_by_rank"][rank]
        assert stream.residual[:19].tolist() == push["derived_residual_by_rank"][rank]
        assert rows[0, :8].numpy().tobytes().hex() == push["derived_packed_hex_by_rank"][rank]


@pytest.mark.parametrize("seed", range(6))
def test_four_levels_lose_nothing_and_shrink_every_blocks_error(seed):
    values = awkward(seed)
    stream = sender(len(values), "2bit")
    rows, out = through(stream, values)
    assert values.nbytes / rows.nbytes > 15
    assert torch.equal(stream.residual, values - out)
    assert all(len(block.unique()) <= 4 for block in out.view(-1, BLOCK))
    assert (stream.residual.view(-1, BLOCK).norm(dim=1) <= 0.95 * values.view(-1, BLOCK).norm(dim=1)).all()
    mean = sum((through(stream, values)[1] for _ in range(199)), out) / 200
    assert (mean - values).norm() < 0.05 * values.norm()


@pytest.mark.parametrize("bad", [float("inf"), float("nan")])
@pytest.mark.parametrize("settings", [("fp16",), ("bf16",), ("2bit",), ("2bit", 0.5)])
def test_an_overflow_gets_through_and_is_then_forgotten(settings, bad):
    stream, values = sender(2 * BLOCK, *settings), torch.randn(2 * BLOCK)
    assert not through(stream, values.index_fill(0, torch.tensor(700), bad))[1].isfinite().all()
    assert through(stream, values)[1].isfinite().all()


class Alone:
    def sum_(self, tensor):
        pass


def test_powersgd_is_exact_on_low_rank_and_recovers_from_zeros_and_overflow():
    torch.manual_seed(0)
    shapes = [torch.Size([40, 64, 3, 3]), torch.Size([3, 5]), torch.Size([128, 128])]
    values = torch.cat([(torch.randn(s[0], 2) @ torch.randn(2, s[1:].numel())).flatten() for s in shapes])
    summer = LowRankSum(Alone(), values, shapes, 4)
    for earlier in (values, values * 0, values * float("inf")):
        summer.sum_(result := earlier.clone())
        assert result.isfinite().all() == earlier.isfinite().all()
        summer.sum_(result := values.clone())
        torch.testing.assert_close(result, values, atol=1e-3, rtol=0)


def test_powersgd_feeds_its_error_back():
    torch.manual_seed(0)
    values = torch.randn(128 * 128)
    summer, total = LowRankSum(Alone(), values, [torch.Size([128, 128])], 4), 0
    for _ in range(300):
        summer.sum_(result := values.clone())
        total += result
    assert torch.linalg.matrix_rank(result.view(128, 128), rtol=1e-4) == 4
    assert (total / 300 - values).norm() < 0.1 * values.norm()


@pytest.mark.parametrize("servers", [1, 2, 3, 7, 100])
@pytest.mark.parametrize("length", [5, 40_000, 1_000_003, 60_000_000])
def test_large_tensors_are_split_evenly(length, servers):
    pieces = cut_for_servers("key", padded(length), servers)
    assert [place.start for _, place in pieces] + [padded(length)] == [0] + [
        place.stop for _, place in pieces
    ]
    assert all(0 < place.stop - place.start <= MAX_PIECE for _, place in pieces)
    loads = [
        sum(place.stop - place.start for at, place in pieces if at == server) for server in range(servers)
    ]
    assert max(loads) - min(loads) <= BLOCK * -(-len(pieces) // servers)
