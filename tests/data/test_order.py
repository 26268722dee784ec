import random

import numpy as np

from paceline.data.order import BatchPlan, epoch_order, uniforms


def test_order_mixes_a_class_sorted_file():
    labels = np.repeat(np.arange(10), 1000)
    first, second = (epoch_order(0, epoch, 10_000, 10_000) for epoch in (0, 1))
    assert sorted(first) == list(range(10_000))
    assert min(len(set(batch)) for batch in labels[first].reshape(-1, 100)) >= 9
    for other in (second, epoch_order(1, 0, 10_000, 10_000), np.arange(10_000)):
        assert abs(np.corrcoef(first, other)[0, 1]) < 0.05


def test_a_longer_epoch_repeats_evenly():
    assert sorted(np.bincount(epoch_order(0, 0, 10, 25))) == [2] * 5 + [3] * 5


def test_ranks_take_equal_steps_and_each_sample_once():
    rng = random.Random(0)
    for _ in range(300):
        count, sizes = rng.randint(1, 200), tuple(rng.randint(1, 9) for _ in range(rng.randint(1, 6)))
        order = epoch_order(0, 0, count, count)
        plans = [BatchPlan(sizes, rank) for rank in range(len(sizes))]
        steps = list(zip(*([order[span] for span in plan.training(count)] for plan in plans), strict=True))
        assert len(steps) == plans[0].batches_in(count)
        assert all(len(part) <= size for step in steps for part, size in zip(step, sizes, strict=True))
        batches = [np.concatenate(step).tolist() for step in steps]
        assert batches == [order[span].tolist() for span in BatchPlan((sum(sizes),), 0).training(count)]
        assert np.concatenate(batches).tolist() == order.tolist()
        assert all(2 * len(batch) >= min(count, sum(sizes)) for batch in batches)
        seen = [index for plan in plans for batch in plan.validation(count) for index in batch]
        assert seen == list(range(count))


def test_draws_depend_on_the_sample_and_not_on_its_company():
    draws = uniforms(3, 1, np.arange(2000), 8)
    assert np.array_equal(uniforms(3, 1, np.array([77, 5]), 8), draws[[77, 5]])
    assert not np.array_equal(uniforms(3, 2, np.arange(2000), 8), draws)
    assert 0 <= draws.min() < 0.001 and 0.999 < draws.max() < 1
    assert np.abs(np.corrcoef(draws.T) - np.eye(8)).max() < 0.1
