"""Settings from a recipe, a file and flags, each beating the one before; and back to a file."""

import os
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from paceline.config.data_rules import DATA_FOLLOWS, asks_for_other_crop
from paceline.config.options import PATH, groups_of, options_of, parse_flags, parse_value
from paceline.config.rules import MOOT, check, refuse_moot
from paceline.config.train import TrainConfig
from paceline.errors import InputError, suggest
from paceline.files import read_text

OPTIONS = options_of(TrainConfig)
FORMAT_VERSION = 1

# A run's config.toml holds what was worked out from its data and its network. When a flag replaces the
# file's value for a key here, the file's values for the options listed with it no longer hold.
FOLLOWS = DATA_FOLLOWS | {"network": ("num_layers",), "macrobatch_size": ("warmup_epochs",)}
# Saving these would make a copy of the run collide with the original, or tie it to one host.
NOT_SAVED = (
    "config",
    "out",
    "nodes",
    "node_rank",
    "address",
    "allow_public_address",
    "profile_worker_suffix",
)


def from_command_line(argv: Sequence[str]) -> TrainConfig:
    return build(parse_flags(TrainConfig, argv, "train"))


def build(flags: Mapping[str, Any]) -> TrainConfig:
    """The checked settings for these parsed flags."""
    file = read_file(flags["config"]) if flags.get("config") else {}
    recipe = flags.get("recipe") or file.get("recipe") or TrainConfig.recipe
    preset = read_recipe(recipe)

    values: dict[str, Any] = {}
    precedence: dict[str, int] = {}
    for level, layer in enumerate(map(_translate_pow, (preset, file, flags))):
        for name in _outdated(values, layer):
            values.pop(name, None)
            precedence.pop(name, None)
        values |= layer
        precedence |= dict.fromkeys(layer, level)

    for rule in MOOT:
        if rule.when(TrainConfig(given=frozenset(values), **values)):
            decided_at = max(precedence.get(name, 0) for name in rule.because)
            for name in values.keys() & rule.names:
                if precedence[name] >= max(decided_at, 1):
                    refuse_moot(name, rule)
                del values[name]
    config = TrainConfig(given=frozenset(values), **values)
    check(config)
    return config


def _outdated(values: Mapping[str, Any], layer: Mapping[str, Any]) -> list[str]:
    replaced = {name for name in layer if name in values and values[name] != layer[name]}
    names = [follower for name in replaced for follower in FOLLOWS.get(name, ())]
    if values.get("random_resized_crop") and asks_for_other_crop(TrainConfig(**layer)):
        names += ["random_resized_crop", *FOLLOWS["random_resized_crop"]]
    if "network" in layer and ":" not in layer["network"]:
        names.append("pretrained")
    if "batch_size" in layer:
        names.append("device_batch_size")
    if layer.keys() & {"gpus", "devices"}:
        names += ["gpus", "devices"]
    return names


def _translate_pow(layer: Mapping[str, Any]) -> dict[str, Any]:
    """MXNet spells the poly schedule `--lr-step-epochs pow2`, and turns it off with a factor of 1."""
    layer = dict(layer)
    if isinstance(layer.get("lr_step_epochs"), str):
        power = layer.pop("lr_step_epochs").removeprefix("pow").lstrip("- ")
        if layer.get("lr_schedule", "poly") != "poly" or "lr_power" in layer:
            raise InputError("--lr-step-epochs powN sets both --lr-schedule and --lr-power; give it or them.")
        if layer.get("lr_factor", 0) < 1:
            layer |= {
                "lr_schedule": "poly",
                "lr_power": parse_value(TrainConfig, "lr_power", power, "pow's N"),
            }
    return layer


def read_recipe(name: str) -> dict[str, Any]:
    return read_file(str(Path(__file__).with_name("recipes") / f"{name}.toml"))


def read_file(path: str) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path, "settings file"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Write lines like lr = 0.1 and network = 'resnet'."
        ) from None
    if table.pop("format_version", FORMAT_VERSION) != FORMAT_VERSION:
        raise InputError(f"{path} was written by a newer Paceline. Upgrade to read it.")
    names = {name: name for name in OPTIONS if name != "config"}
    names |= {alias.lstrip("-"): name for name, spec in OPTIONS.items() for alias in spec.aliases}
    values = {}
    for key, value in table.items():
        if isinstance(value, dict):
            raise InputError(
                f"{path} has a section [{key}]. Options stand at the top level; remove the line."
            )
        name = names.get(key.lstrip("-").replace("-", "_").lower())
        if name is None:
            raise InputError(f"{path}: '{key}' is not an option.{suggest(key, names)}")
        if name in values:
            raise InputError(f"{path} sets {name} twice. Keep one.")
        values[name] = parse_value(TrainConfig, name, value, f"{key} in {path}")
    return values


def to_toml(config: TrainConfig) -> str:
    """The settings as a file that `--config` reads, from any folder."""
    as_read = TrainConfig(**{name: getattr(config, name) for name in OPTIONS}, given=frozenset(OPTIONS))
    left_out = {*NOT_SAVED, *(name for rule in MOOT if rule.when(as_read) for name in rule.names)}
    # These follow from the machine and the size of the job, which a copy of the run may change.
    left_out |= {"data_nthreads", "kv_store", "compile"} - config.given
    table: dict[str, Any] = {"format_version": FORMAT_VERSION}
    for _, group in groups_of(TrainConfig):
        for name in options_of(group):
            value = getattr(config, name)
            if name not in left_out and value not in (None, ""):
                table[name] = os.path.abspath(value) if OPTIONS[name].kind is PATH else value
    # A file name that isn't UTF-8 can't be written as TOML.
    return tomli_w.dumps(table).encode(errors="replace").decode()


def shared_settings(config: TrainConfig) -> dict[str, Any]:
    """The settings on which all workers of a job must agree."""
    return {name: getattr(config, name) for name, spec in OPTIONS.items() if not spec.per_host}
