"""Run benchmarks and write their tables into docs/performance.md, where a marker names each one."""

import argparse
import importlib
import importlib.metadata
import os
import re
from pathlib import Path

from benchmarks.harness import HERE

PAGE = HERE.parent / "docs/performance.md"


def machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    vectors = " with AVX-512" if "avx512f" in Path("/proc/cpuinfo").read_text() else ""
    cores = f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else 'an unnamed CPU'}{vectors}"
    return f"Measured on {cores}, torch {importlib.metadata.version('torch')}."


def main():
    names = re.findall(r"<!-- benchmark: (\w+) -->", PAGE.read_text())
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--data", required=True, help="the folder with imagenet-200.rec and cifar10.tar.xz")
    parser.add_argument("only", nargs="*", help=f"some of {', '.join(names)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.only) - set(names):
        parser.error(f"there is no benchmark {unknown.pop()}")
    os.environ["PACELINE_BENCHMARK_DATA"] = os.path.abspath(arguments.data)
    for name in arguments.only or names:
        text = f"{importlib.import_module(f'benchmarks.{name}').measure()}\n\n{machine()}"
        print(text, flush=True)
        before, marker, rest = PAGE.read_text().partition(f"<!-- benchmark: {name} -->")
        PAGE.write_text(f"{before}{marker}\n{text}\n{rest[rest.index('<!-- end -->') :]}")


main()
