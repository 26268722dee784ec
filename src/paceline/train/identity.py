"""What makes a run the same run, on another host or on another day."""

import dataclasses
from typing import Any

from paceline import __version__
from paceline.config.load import shared_settings
from paceline.config.options import as_text, flag, parse_value
from paceline.config.train import TrainConfig
from paceline.data.dataset import Dataset
from paceline.data.order import derive_seed
from paceline.data.source import fingerprint
from paceline.errors import InputError
from paceline.kv.group import Group

# These may change when a run is resumed: they don't alter the steps already taken, or those to come.
FREE = (
    *("max_steps", "disp_batches", "loss", "monitor", "save_period", "checkpoint_seconds", "stall_seconds"),
    *("profile_server_suffix", "recipe", "num_servers", "kv_store", "num_epochs"),
)


def data_facts(data: Dataset) -> dict[str, str]:
    return {
        "the training set": fingerprint(data.train) if data.train else "none",
        "the validation set": fingerprint(data.val) if data.val else "none",
        "the class list": f"{len(data.class_names)} names with checksum {derive_seed(*data.class_names):x}",
    }


def settings_text(config: TrainConfig) -> dict[str, str]:
    return {name: as_text(value) for name, value in shared_settings(config).items()}


def chosen_settings(config: TrainConfig) -> str:
    return str([item for item in settings_text(config).items() if item[0] in config.given])


def require_same_job(config: TrainConfig, facts: dict[str, str], group: Group) -> None:
    """Collective."""
    group.require_same(
        {"Paceline's version": __version__} | facts, "Give every host the same data and version."
    )
    settings = {flag(name): text for name, text in settings_text(config).items()}
    group.require_same(settings, "Start every node with the same settings.")


def describe_run(config: TrainConfig, facts: dict[str, str]) -> dict[str, Any]:
    return {"data": facts, "settings": settings_text(config), "given": sorted(config.given)}


def reuse_choices(config: TrainConfig, saved: dict[str, Any]) -> TrainConfig:
    """The settings, with what the saved run chose by itself wherever this one would now choose otherwise."""
    now = settings_text(config)
    automatic = now.keys() - config.given - set(saved["given"]) - (set(FREE) - {"num_epochs"})
    choices: dict[str, Any] = {
        name: None if text == "None" else parse_value(TrainConfig, name, text, f"the checkpoint's {name}")
        for name, text in saved["settings"].items()
        if name in automatic and text != now[name]
    }
    return dataclasses.replace(config, given=config.given | set(choices), **choices) if choices else config


def require_same_run(folder: str, now: dict[str, Any], saved: dict[str, Any]) -> None:
    # An option that is newer than the checkpoint counts as unchanged unless the user sets it.
    was = {k: v for k, v in now["settings"].items() if k not in now["given"]} | saved["settings"]
    changed = [name for name, text in now["settings"].items() if name not in FREE and was.get(name) != text]
    if int(now["settings"]["num_epochs"]) < int(was["num_epochs"]):
        changed.append("num_epochs")
    if (now["settings"]["kv_store"] == "dist_async") != (was["kv_store"] == "dist_async"):
        changed.append("kv_store")
    differences = [
        f"{flag(name)} was {was.get(name, 'unset')}, and is now {now['settings'][name]}" for name in changed
    ]
    refuse_differences(folder, differences)


def require_same_data(folder: str, facts: dict[str, str], saved: dict[str, Any]) -> None:
    was = saved["data"]
    refuse_differences(folder, [f"{k} was {was[k]}, and is now {v}" for k, v in facts.items() if was[k] != v])


def refuse_differences(folder: str, differences: list[str]) -> None:
    if differences:
        raise InputError(
            f"{folder} holds a different run: {'; '.join(differences)}. "
            "To go on with it, use its settings and data. For a new run, choose another --out."
        )
