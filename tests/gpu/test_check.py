import re
import sys

from helpers import TESTS, Job


def test_the_comparison_runs_on_the_cpu_at_toy_size(tmp_path):
    script = (
        "from benchmarks.gpu_check import *; print(compare(Scale('cpu', 'resnet18', 32, 2, 1, 1, 10, 4096)))"
    )
    out = (
        Job([sys.executable, "-c", script], {"BENCHMARK_WORK": tmp_path}, cwd=TESTS.parent).finish().ok().out
    )
    rows = out.splitlines()[2:]
    assert len(rows) == 6 and all(re.search(r"\| [\d,.]+(/s|%| ms) \|", row) for row in rows)
    assert len(re.findall(r"/s \| [\d.]+x \|", out)) == 3
