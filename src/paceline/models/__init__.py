"""Networks: MXNet's by their names, timm's, and the user's own."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from paceline.models.build import build_network, resolve_depth

__all__ = ["build_network", "resolve_depth"]


def __getattr__(name: str) -> Any:
    # Imported on first use, so that `hub` doesn't wait for torch. Users' scripts import them from here.
    if name in __all__:
        return getattr(importlib.import_module("paceline.models.build"), name)
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
