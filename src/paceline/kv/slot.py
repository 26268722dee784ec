"""A stored value and its optimizer. A server keeps one per piece; with folded servers, each worker does."""

import inspect
from typing import Any

import torch

from paceline.errors import InputError, suggest

# Rules that treat each value on its own, so that a tensor can be cut anywhere between servers.
RULES = ("SGD", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Adagrad", "Adadelta", "RMSprop")
# How to run, not what to compute.
MECHANICS = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")


def describe_rule(optimizer: torch.optim.Optimizer, group: int = 0, **overrides: Any) -> dict[str, Any]:
    """An optimizer's rule and current settings, as JSON. Nothing but these reaches a server."""
    name = type(optimizer).__name__
    if name not in RULES or type(optimizer) is not getattr(torch.optim, name):
        raise InputError(
            f"a store can't run the optimizer {name}: it takes torch.optim's {', '.join(RULES)}. "
            "Choose one of those, or a synchronous store with paceline.Trainer."
        )
    settings = {key: optimizer.param_groups[group][key] for key in optimizer.defaults if key not in MECHANICS}
    settings = {key: value.tolist() if hasattr(value, "tolist") else value for key, value in settings.items()}
    return {"name": name, "settings": settings | overrides}


def find_rule(name: str) -> type[torch.optim.Optimizer]:
    known = {rule.lower(): rule for rule in RULES}
    if name.lower() not in known:
        raise InputError(
            f"a store has no optimizer '{name}'; it has {', '.join(RULES)}.{suggest(name, known)}"
        )
    return getattr(torch.optim, known[name.lower()])


class Slot:
    def __init__(self, value: torch.Tensor) -> None:
        self.value = value
        self._optimizer: torch.optim.Optimizer | None = None

    def optimizer(self, rule: dict[str, Any]) -> torch.optim.Optimizer:
        kind: Any = find_rule(rule["name"])
        if self._optimizer is None or type(self._optimizer) is not kind:
            fused = (
                {"fused": True} if rule["name"] in ("SGD", "Adam", "AdamW") and not self.value.is_mps else {}
            )
            accepted = inspect.signature(kind).parameters
            self._optimizer = kind(
                [self.value], **{k: v for k, v in rule["settings"].items() if k in accepted}, **fused
            )
        assert self._optimizer
        self._optimizer.param_groups[0].update(rule["settings"])
        return self._optimizer

    def update(self, pushed: torch.Tensor, rule: dict[str, Any] | None) -> None:
        """What was pushed feeds the optimizer or, without one, replaces the value."""
        if rule is None:
            self.value.copy_(pushed)
        else:
            self.value.grad = pushed.mul_(rule["rescale"]) if rule.get("rescale", 1) != 1 else pushed
            self.optimizer(rule).step()
            self.value.grad = None
