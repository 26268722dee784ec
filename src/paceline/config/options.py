"""Options as typed dataclass fields. Flags, help, settings files and the reference page derive from them.

Every value passes through its `Kind`, as text, whether it came from a flag or from a file.
"""

import argparse
import dataclasses
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Self

from paceline.errors import InputError, suggest


@dataclass(frozen=True)
class Kind:
    """How an option's text becomes a value. `parse` raises ValueError with what it expected."""

    metavar: str
    parse: Callable[[str], Any]


def _bounded(convert: Callable[[str], float], noun: str, low: float, high: float) -> Callable[[str], Any]:
    def parse(text: str) -> float:
        try:
            value = convert(text)
        except ValueError:
            raise ValueError(f"expected {noun}") from None
        if not low <= value <= high:
            raise ValueError(f"expected {noun} from {low:,} to {high:,}")
        return value

    return parse


def integer(low: int = 0, high: int = 10**12) -> Kind:
    return Kind("N", _bounded(int, "a whole number", low, high))


def number(low: float = 0, high: float = math.inf) -> Kind:
    finite = _bounded(float, "a number", -sys.float_info.max, sys.float_info.max)
    return Kind("X", _bounded(finite, "a number", low, high))


def choice(*names: str) -> Kind:
    def parse(text: str) -> str:
        if text.lower() not in names:
            raise ValueError(f"expected one of {', '.join(names)}.{suggest(text.lower(), names)}")
        return text.lower()

    return Kind("|".join(names), parse)


def comma_list(item: Kind, metavar: str, lengths: Sequence[int] = ()) -> Kind:
    def parse(text: str) -> tuple[Any, ...]:
        values = tuple(item.parse(word.strip()) for word in text.strip("()[] ").split(",") if word.strip())
        if lengths and len(values) not in lengths:
            raise ValueError(f"expected {metavar}")
        return values

    return Kind(metavar, parse)


def _switch(text: str) -> bool:
    if text.lower() not in ("0", "1", "false", "true"):
        raise ValueError("expected 0 or 1")
    return text.lower() in ("1", "true")


SWITCH = Kind("0|1", _switch)
# A switch that takes no value, so it can stand before a positional argument.
FLAG = Kind("", _switch)
NAME = Kind("NAME", str)
PATH = Kind("PATH", os.path.expanduser)


@dataclass(frozen=True)
class Option:
    kind: Kind
    help: str
    aliases: tuple[str, ...] = ()
    # Words for the default, where it depends on the data or the machine.
    auto: str = ""
    # Whether the workers of one job may differ in it.
    per_host: bool = False
    # Whether it is required, and given by its place instead of a flag.
    positional: bool = False
    # Whether a list may also be typed as several words. A positional one is only that, and `kind` is for each word.
    words: bool = False


def option(default: Any, kind: Kind, help: str, **details: Any) -> Any:
    return dataclasses.field(default=default, metadata={"option": Option(kind, help, **details)})


def same_as(config_class: type, name: str) -> Any:
    """Another command's option, declared again."""
    metadata = {"option": options_of(config_class)[name]}
    return dataclasses.field(default=getattr(config_class, name), metadata=metadata)


def options_of(config_class: type) -> dict[str, Option]:
    return {f.name: f.metadata["option"] for f in dataclasses.fields(config_class) if "option" in f.metadata}


def groups_of(config_class: type) -> Iterator[tuple[str, type]]:
    """The title and class of each group of options. A config's groups are its base classes."""
    bases = [base for base in config_class.__bases__ if dataclasses.is_dataclass(base) and options_of(base)]
    for group in bases:
        yield (group.__doc__ or "").splitlines()[0].rstrip("."), group
    if not bases:
        yield "Options", config_class


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_text(value: Any) -> str:
    """A value as it would be typed after its flag."""
    if isinstance(value, list | tuple):
        return ",".join(map(as_text, value))
    return str(int(value) if isinstance(value, bool) else value)


def default_text(group: type, name: str) -> str:
    default = getattr(group, name)
    return options_of(group)[name].auto or ("" if default is None else as_text(default))


def parse_value(config_class: type, name: str, value: Any, where: str) -> Any:
    try:
        return options_of(config_class)[name].kind.parse(as_text(value))
    except ValueError as error:
        raise InputError(f"{where} can't be '{as_text(value)}': {error}") from None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See '{self.prog} --help'.")


def _shape(name: str, spec: Option) -> dict[str, Any]:
    if spec.kind is FLAG:
        return {"action": "store_const", "const": "1"}
    if spec.kind is SWITCH:
        return {"metavar": spec.kind.metavar, "nargs": "?", "const": "1"}
    return {
        "metavar": name.upper() if spec.positional else spec.kind.metavar,
        "nargs": "+" if spec.words else None,
    }


def parse_flags(config_class: type, argv: Sequence[str], command: str) -> dict[str, Any]:
    """The options that `argv` gives, and no others. Prints the help and exits if asked to."""
    places = [name.upper() for name, spec in options_of(config_class).items() if spec.positional]
    parser = _Parser(
        prog=f"paceline {command}",
        usage=" ".join(["%(prog)s", *places, "[OPTIONS]"]),
        description=config_class.__doc__,
        argument_default=argparse.SUPPRESS,
    )
    for title, group in groups_of(config_class):
        section = parser.add_argument_group(title)
        for name, spec in options_of(group).items():
            default = "" if spec.kind is FLAG else default_text(group, name)
            words = f"{spec.help} Default: {default}." if default else spec.help
            names = [name] if spec.positional else [flag(name), *spec.aliases]
            section.add_argument(*names, help=words.replace("%", "%%"), **_shape(name, spec))
    namespace, unknown = parser.parse_known_args(argv)
    found, values = vars(namespace), {}
    for name, spec in options_of(config_class).items():
        if spec.positional and spec.words:
            # Words that follow a later flag are left over, and so is all that follows a later `--`.
            end = unknown.index("--") if "--" in unknown else len(unknown)
            more = [word for word in unknown[:end] if not word.startswith("-")] + unknown[end + 1 :]
            unknown = [word for word in unknown[:end] if word.startswith("-")]
            values[name] = tuple(map(spec.kind.parse, [*found.pop(name), *more]))
    if unknown:
        word = unknown[0].partition("=")[0]
        hint = suggest(word, map(flag, options_of(config_class))) or f" See '{parser.prog} --help'."
        raise InputError(f"'{word}' is not an option of {parser.prog}.{hint}")
    return values | {name: parse_value(config_class, name, text, flag(name)) for name, text in found.items()}


@dataclass(frozen=True)
class Settings:
    # The options that the user set. The rest may still be filled in from the data and the machine.
    given: frozenset[str] = frozenset()
    # Those that a recipe or a pretrained model has chosen since, in order.
    decided: tuple[str, ...] = ()

    def is_set(self, name: str) -> bool:
        return name in self.given or name in self.decided

    def fill(self, **values: Any) -> Self:
        """A copy with these values for the options that are not yet set."""
        return dataclasses.replace(self, **{k: v for k, v in values.items() if not self.is_set(k)})

    def decide(self, **values: Any) -> Self:
        """Like `fill`, but the values then count as set."""
        decided = (*self.decided, *(name for name in values if not self.is_set(name)))
        return dataclasses.replace(self.fill(**values), decided=decided)


@dataclass(frozen=True)
class Moot:
    """`names` would have no effect `when` the settings are so, which the options in `because` decide."""

    names: tuple[str, ...]
    because: tuple[str, ...]
    when: Callable[[Any], bool]
    reason: str
