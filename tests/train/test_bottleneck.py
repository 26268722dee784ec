import pytest

from paceline.config.train import TrainConfig
from paceline.report.bottleneck import diagnose
from paceline.report.records import Score, Window


@pytest.mark.parametrize(
    ("waits", "words"),
    [
        (
            [(0, 0.2), (0, 0.4)],
            "data 0%, compute 97%, network 3%; slowest host a:0; most likely to help: --compile",
        ),
        ([(0, 6), (0, 5)], "network 55%; slowest host b:1; most likely to help: --gc-type auto"),
        ([(0, 6), (0, 0.1)], "a smaller --batch-size on b:1"),
        ([(0, 6), (6, 0)], "--cache-size 256"),
    ],
)
def test_the_advice_follows_the_waits(waits, words):
    workers = [Window(Score(100), 10, data_s, network_s) for data_s, network_s in waits]
    assert words in diagnose(TrainConfig(), workers, ["a:0", "b:1"], ["--compile"])
