"""Networks: MXNet's by their names, timm's, and the user's own."""

from paceline.models.build import build_network, resolve_depth

__all__ = ["build_network", "resolve_depth"]
