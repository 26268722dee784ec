"""A trainer's state as named tensors, and back. A checkpoint is a model file that also holds these."""

from collections.abc import Mapping

import torch

from paceline.kv.engines import AsyncEngine, SyncEngine
from paceline.train.average import LATEST
from paceline.train.trainer import Trainer

# No parameter's name has a slash, so these can't collide with the network's.
OPTIMIZER, GUARD, EXCHANGE = "optimizer/", "guard/", "exchange/"


def _parameters(trainer: Trainer) -> list[torch.Tensor]:
    return [parameter for options in trainer.optimizer.param_groups for parameter in options["params"]]


def trainer_state(trainer: Trainer) -> dict[str, torch.Tensor]:
    """The live tensors that all ranks have in common."""
    if isinstance(trainer.engine, AsyncEngine):
        trainer.engine.pull()
        trainer.engine.fetch_optimizer_state()
    state = dict(trainer.net.state_dict()) | (trainer.average.state() if trainer.average else {})
    for number, entries in trainer.optimizer.state_dict()["state"].items():
        state |= {f"{OPTIMIZER}{number}/{key}": value for key, value in entries.items() if value is not None}
    # timm's LAMB counts its steps per group.
    for number, options in enumerate(trainer.optimizer.param_groups):
        if "step" in options:
            state[f"{OPTIMIZER}group/{number}"] = torch.as_tensor(options["step"])
    if isinstance(trainer.engine, AsyncEngine):
        trainer.optimizer.state.clear()
    return state | {GUARD + name: tensor for name, tensor in trainer.guard.state().items()}


def _own_buffers(trainer: Trainer) -> dict[str, torch.Tensor]:
    buffers = dict(trainer.net.named_buffers()) | trainer.statistics()
    return {f"buffer/{name}": buffer for name, buffer in buffers.items()}


def own_state(trainer: Trainer) -> dict[str, torch.Tensor]:
    """The live tensors in which this rank differs from the others."""
    state = _own_buffers(trainer)
    if isinstance(trainer.engine, SyncEngine) and not trainer.is_tuning:
        state |= {EXCHANGE + name: tensor for name, tensor in trainer.engine.state().items()}
    return state | {"samples": torch.tensor(trainer.samples_since_average)}


def load_own_state(trainer: Trainer, state: Mapping[str, torch.Tensor], with_residuals: bool) -> None:
    for name, buffer in _own_buffers(trainer).items():
        buffer.copy_(state[name])
    trainer.samples_since_average = int(state["samples"])
    if isinstance(trainer.engine, SyncEngine) and with_residuals:
        trainer.engine.load_state(
            {k.removeprefix(EXCHANGE): t for k, t in state.items() if k.startswith(EXCHANGE)}
        )


def load_trainer_state(trainer: Trainer, state: Mapping[str, torch.Tensor]) -> None:
    """Collective."""
    trainer.net.load_state_dict({name: tensor for name, tensor in state.items() if "/" not in name})
    for name, live in trainer.average.state().items() if trainer.average else ():
        # A file that was trained without an average starts one.
        live.copy_(state.get(name, state.get(name.removeprefix(LATEST), live)))
    parameters, saved = _parameters(trainer), trainer.optimizer.state_dict()
    saved["state"] = {number: dict(entries) for number, entries in saved["state"].items()}
    for name, tensor in state.items():
        if name.startswith(OPTIMIZER):
            _, number, key = name.split("/")
            if number == "group":
                saved["param_groups"][int(key)]["step"] = tensor
                continue
            parameter = parameters[int(number)]
            if tensor.shape == parameter.shape and tensor.dim():
                # Fused optimizers walk memory in order, so state must be laid out as its parameter is.
                tensor = torch.empty_like(parameter).copy_(tensor)
            saved["state"].setdefault(int(number), {})[key] = tensor
    trainer.optimizer.load_state_dict(saved)
    for name, live in trainer.guard.state().items():
        live.copy_(state.get(GUARD + name, live))
    if isinstance(trainer.engine, AsyncEngine):
        trainer.engine.send_state()
