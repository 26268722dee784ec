import re
import sys

from helpers import TESTS, Job


def test_the_comparison_runs_on_the_cpu_at_toy_size():
    script = "from benchmarks.gpu_check import compare; print(compare('cpu', 32, 2, 1, 1))"
    out = Job([sys.executable, "-c", script], cwd=TESTS.parent).finish().ok().out
    assert re.findall(r"(?m)^\| (\w+) \| [\d,]+ \| [\d,]+ \| [\d.]+x \|$", out) == ["float32", "bfloat16"]
