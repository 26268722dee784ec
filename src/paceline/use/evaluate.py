"""`paceline eval`: a run's validation, for any model and any labelled images."""

import sys
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

from paceline.config.eval import EvalConfig
from paceline.config.load import read_file
from paceline.data.builtin import open_builtin
from paceline.data.classes import check_range, renumber
from paceline.data.formats import open_source
from paceline.data.loader import Batch
from paceline.data.order import BatchPlan, share
from paceline.data.source import Source, counts_text, fingerprint
from paceline.errors import InputError
from paceline.kv.placement import Placement
from paceline.kv.rendezvous import join
from paceline.models.opening import open_model
from paceline.models.saved import MODEL_NAME, ModelCard, checksum, copy_out
from paceline.train import hardware
from paceline.train.damage import DamageList
from paceline.train.scoring import Scorer
from paceline.use import scorecard
from paceline.use.runner import Runner, usual_batch_size
from paceline.use.text import printable


def evaluate(config: EvalConfig, place: Placement) -> None:
    """Collective. Rank 0 prints the result; notes go to standard error."""
    device = hardware.choose_device(config.processes, place)
    net, card = open_model(config.model, **config.overrides)
    source = _labelled_images(config, card)
    group = join()
    cores = hardware.share_cores(group, place)
    if group.size > 1:
        facts = {"the data": fingerprint(source), "the model's checksum": _checksum(net, card)}
        group.require_same(facts, "Give every host the same files and flags.")

    def note(line: str) -> None:
        if group.rank == 0:
            print(printable(line), file=sys.stderr, flush=True)

    if source.ignored:
        note(f"Ignored files in {source.path}: {counts_text(source.ignored)}")
    config = _as_the_run_did(config, card, device, note)
    runner = Runner(net, card.preprocessing, device, config)
    plan = BatchPlan(tuple(group.gather(runner.batch_size)), group.rank)
    loader, scorer = runner.loader(source, cores), Scorer([], device)
    batches: Iterable[Batch] = loader.load(plan.validation(len(source)))
    if group.rank == 0 and sys.stderr.isatty():
        own = share(len(source), plan.device_batch_sizes, 0)
        batches = _with_progress(batches, -(-own.stop // runner.batch_size))
    scorer.add(runner, runner.feed, batches, card.preprocessing.mirrored)
    DamageList(group, note).collect("val", loader)
    score, confusions = scorer.total(group)
    if score.non_finite:
        note(f"The model's outputs are not finite for {score.non_finite:,} images, which count as wrong.")
    if group.rank == 0:
        figures = scorecard.figures(score, confusions, card.class_names)
        print(
            scorecard.as_json(figures, config.details)
            if config.json
            else scorecard.as_text(figures, config.details)
        )
    # Rank 0 serves the store, and a launcher may end all once one has gone.
    sys.stdout.flush()
    group.barrier()


def _labelled_images(config: EvalConfig, card: ModelCard) -> Source:
    """Named classes are matched to the model's by name. Numbered ones are taken as its outputs."""
    if config.dataset:
        source = open_builtin(config.dataset, config.data_dir)[1]
    else:
        source = open_source(config.data_val, config.data_val_idx, config.val_labels)
    if source.class_names is None:
        check_range(source, card.class_names, config.model)
        return source
    if all(map(str.isdecimal, card.class_names)) and not any(map(str.isdecimal, source.class_names)):
        raise InputError(
            f"{source.path} has named classes, and {config.model} has only numbers for its own. "
            "Pass --classes FILE, with one name per line, label 0 first."
        )
    source.labels = renumber(source, source.class_names, card.class_names, config.model)
    return source


def _checksum(net: torch.nn.Module, card: ModelCard) -> str:
    return checksum(copy_out(net.state_dict()), card.to_metadata() | {"network": ""})


def _as_the_run_did(
    config: EvalConfig, card: ModelCard, device: torch.device, note: Callable[[str], None]
) -> EvalConfig:
    """A run in half precision validated in it. Its rounding shows in the figure, and depends on the batch's size."""
    folder = Path(config.model).parent if Path(config.model).name == MODEL_NAME else Path(config.model)
    try:
        run = read_file(str(folder / "config.toml"))
    except InputError:
        return config
    dtype = run.get("dtype", "float32")
    if dtype == "float32" or config.fill(dtype=dtype).dtype != dtype:
        return config
    if "dtype" not in config.given and not _is_native(dtype, device):
        note(f"The run validated in {dtype}, which is slow here. For its very figure, add --dtype {dtype}.")
        return config
    size = run.get("device_batch_size") or run.get("batch_size", 0)
    # A far larger one was probably divided among devices, or made for another kind.
    return config.fill(
        dtype=dtype, batch_size=size if size <= 4 * usual_batch_size(card.preprocessing, device) else 0
    )


def _is_native(dtype: str, device: torch.device) -> bool:
    if device.type == "cpu":
        return dtype == "bfloat16" and torch.cpu._is_avx512_bf16_supported()
    return dtype == "float16" or (device.type == "cuda" and torch.cuda.is_bf16_supported(False))


def _with_progress(batches: Iterable[Batch], total: int) -> Iterable[Batch]:
    from rich.console import Console
    from rich.progress import track

    return track(batches, "Scoring", total, console=Console(stderr=True), transient=True)
