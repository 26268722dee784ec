"""Train image classifiers on one machine or many, with one command."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline import kv
    from paceline.train.split import SplitSampler, split_and_load
    from paceline.train.trainer import Trainer
    from paceline.use.library import load_model

__version__ = "0.1.0"
__all__ = ["SplitSampler", "Trainer", "kv", "load_model", "split_and_load"]

# Imported on first use, because help and launching must not wait for torch.
_HOMES = {
    "Trainer": "train.trainer",
    "SplitSampler": "train.split",
    "split_and_load": "train.split",
    "load_model": "use.library",
}


def __getattr__(name: str) -> Any:
    if name == "kv":
        return importlib.import_module("paceline.kv")
    if name in _HOMES:
        return getattr(importlib.import_module(f"paceline.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'paceline' has no attribute '{name}'")
