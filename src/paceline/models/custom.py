"""The user's own network: `module:function` or `path/file.py:function`."""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from torch import nn

from paceline.errors import InputError, suggest
from paceline.models.initializers import Initializer, initialize
from paceline.models.probe import describe, probe
from paceline.models.spec import ImageShape, Spec


class CustomNetwork:
    def __init__(self, name: str) -> None:
        self.name = name
        self._function = _load_function(name)
        # Module's own constructor declares **kwargs, but only in order to refuse them.
        bare_class = inspect.getattr_static(self._function, "__init__") is nn.Module.__init__
        self._signature = inspect.Signature() if bare_class else inspect.signature(self._function)

    def depth(self, num_layers: int | None, image_shape: ImageShape) -> int | None:
        if num_layers is not None and not self._accepts("num_layers"):
            raise InputError(
                f"--network {self.name} takes no num_layers, so --num-layers {num_layers} would do nothing. "
                "Leave out --num-layers, or give the function that parameter."
            )
        if num_layers is None and (parameter := self._signature.parameters.get("num_layers")):
            return parameter.default if isinstance(parameter.default, int) else None
        return num_layers

    def build(self, spec: Spec, initializer: Initializer | None) -> nn.Module:
        net = self._call(spec)
        if not isinstance(net, nn.Module):
            raise InputError(
                f"--network {self.name} returned {type(net).__name__}. Make it return a torch.nn.Module."
            )
        advice = "Change the network or --image-shape."
        # Evaluation goes first, and the initializer last, because lazy layers get their tensors here.
        for training in False, True:
            probe(self.name, net, spec, training=training, advice=advice)
        if initializer is not None:
            initialize(net, initializer)
        return net

    def _call(self, spec: Spec) -> object:
        offered = {"num_classes": spec.num_classes, "image_shape": spec.image_shape, "num_layers": spec.depth}
        keywords = {key: value for key, value in offered.items() if value is not None and self._accepts(key)}
        try:
            self._signature.bind(**keywords)
        except TypeError as error:
            raise InputError(
                f"--network {self.name} can't be called: {error}. It is given only num_classes, image_shape "
                "and, with --num-layers, num_layers. Give its other parameters defaults."
            ) from error
        try:
            return self._function(**keywords)
        except Exception as error:
            raise InputError(
                f"--network {self.name} raised {_located(error)}, when called with {keywords}. "
                "Fix it, or wrap it in a function that calls it as it needs."
            ) from error

    def _accepts(self, keyword: str) -> bool:
        try:
            self._signature.bind_partial(**{keyword: None})
        except TypeError:
            return False
        return True


def _load_function(name: str) -> Callable[..., object]:
    # From the right, because a Windows path has a colon of its own.
    source, _, attribute = name.rpartition(":")
    try:
        module = _import_file(Path(source).expanduser()) if source.endswith(".py") else _import_module(source)
    except Exception as error:
        raise InputError(
            f"--network {name}: can't import {source!r} ({_located(error)}). Name a working module that is "
            "installed or in the current folder, as module:function, or a file, as path/file.py:function."
        ) from error
    function = getattr(module, attribute, None)
    if not callable(function):
        callables = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(
            f"--network {name}: {source} has no function {attribute!r}.{suggest(attribute, callables)} "
            "Name a function that returns a torch.nn.Module."
        )
    return function


def _import_module(name: str) -> ModuleType:
    _search_last(Path.cwd())
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    path = path.resolve(strict=True)
    # Named after the whole path, so that a file called `random.py` or `model.py` replaces no other module.
    name = "paceline_network" + "".join(c if c.isalnum() else f"_{ord(c):x}_" for c in str(path))
    if name not in sys.modules:
        _search_last(path.parent)
        found = importlib.util.spec_from_file_location(name, path)
        assert found is not None and found.loader is not None, "every .py file has a loader"
        sys.modules[name] = module = importlib.util.module_from_spec(found)
        try:
            found.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_last(folder: Path) -> None:
    """Let imports find the folder's modules, without their hiding the ones that training imports later."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _located(error: Exception) -> str:
    """The error with the line of the user's code that led to it, since no traceback is shown."""
    ours = (str(Path(__file__).parent), str(Path(inspect.__file__).parent), "<frozen")
    frames = [f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(ours)]
    return describe(error) + (f" at {frames[0].filename}:{frames[0].lineno}" if frames else "")
