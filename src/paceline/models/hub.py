"""timm's pretrained weights, from the Hugging Face hub to its cache on this host.

torch isn't imported for a tagged name that is cached. Any other name needs timm's list of weights.
"""

import contextlib
import os
import threading
from pathlib import Path

from paceline.errors import InputError, suggest

PREFIX = "timm/"
# The hub's other weight files are pickles.
WEIGHTS = "model.safetensors"
ANSWER_SECONDS = 5.0
MODELS = "a run folder, a model file, an MXNet .params file, or a timm name such as timm/resnet18.a1_in1k"


def is_path(name: str) -> bool:
    """Whether a MODEL means a file or folder. A mistyped path is never sent to the hub."""
    rest = name.removeprefix(PREFIX)
    return (
        os.path.lexists(name) or os.path.basename(rest) != rest or name.endswith((".safetensors", ".params"))
    )


def tagged(name: str) -> str:
    """`architecture.tag`, with timm's default tag if the name has none. Raises unless timm has such weights."""
    import timm

    bare = name.removeprefix(PREFIX)
    if timm.is_model(bare):
        # timm raises this for a tag that it doesn't know.
        with contextlib.suppress(RuntimeError):
            if (config := timm.models.get_pretrained_cfg(bare)) and config.hf_hub_id:
                return ".".join(filter(None, (config.architecture, config.tag)))
    raise InputError(
        f"'{name}' is not a file or folder, and timm has no weights of that name."
        f"{suggest(bare, timm.list_pretrained())} Give {MODELS}."
    )


def fetch(name: str) -> None:
    """Make sure that this host has the weights, if MODEL is a timm name."""
    if not is_path(name):
        weights_file(name)


def is_available(name: str) -> bool:
    """Whether MODEL is on this host, after fetching it if it is a timm name."""
    try:
        fetch(name)
    except InputError:
        return False
    return not is_path(name) or os.path.exists(name)


def weights_file(name: str) -> Path:
    """The cached weights of a timm name. Only a miss uses the network."""
    if found := _cached(PREFIX + name.removeprefix(PREFIX)):
        return found
    full_name = tagged(name)
    import timm

    repository = str(timm.models.get_pretrained_cfg_value(full_name, "hf_hub_id"))
    return _cached(repository) or _download(repository)


def _cached(repository: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repository, WEIGHTS)
    except (ValueError, OSError):
        return None
    return Path(found) if isinstance(found, str) else None


def _download(repository: str) -> Path:
    from huggingface_hub import constants, hf_hub_download

    try:
        _require_answer(repository)
        return Path(hf_hub_download(repository, WEIGHTS))
    except (
        Exception
    ) as error:  # The library passes on those of its HTTP client, which changes with its version.
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(
            f"the weights of {repository} are not in {constants.HF_HUB_CACHE}, and can't be fetched from "
            f"{constants.ENDPOINT} ({cause}). On a machine with internet access, run `hf download {repository} "
            f"{WEIGHTS}`; then copy its cache folder here, or name a shared one in HF_HUB_CACHE."
        ) from None


def _require_answer(repository: str) -> None:
    """The library's own download retries for minutes, and no timeout of its covers a name lookup."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    failures: list[Exception] = []

    def ask() -> None:
        # A small file, which even a mirror that must fetch it first answers for at once.
        try:
            get_hf_file_metadata(hf_hub_url(repository, "config.json"), timeout=2 * ANSWER_SECONDS)
        except Exception as error:
            if not (isinstance(error, HfHubHTTPError) and error.response.status_code == 404):
                failures.append(error)

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(ANSWER_SECONDS)
    if thread.is_alive():
        raise TimeoutError(f"no answer in {ANSWER_SECONDS:g} s")
    if failures:
        raise failures[0]
