"""MXNet's saved models, opened without MXNet."""

from paceline.models.mxnet.checkpoint import NETWORK, read_mxnet_model
from paceline.models.mxnet.network import build_from_graph

__all__ = ["NETWORK", "build_from_graph", "read_mxnet_model"]
