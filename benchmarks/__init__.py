"""Paceline beside its peers. `python -m benchmarks --data DIR` writes the tables of docs/performance.md."""
