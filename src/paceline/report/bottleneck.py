"""Where an epoch's time went, and the one change most likely to shorten it."""

from collections.abc import Sequence

from paceline.config.train import TrainConfig
from paceline.report.records import Window, side_by_side

# A smaller share of the time isn't worth a user's attention.
NOTABLE = 0.1


def diagnose(
    config: TrainConfig, workers: Sequence[Window], names: Sequence[str], faster: Sequence[str]
) -> str:
    """`faster` holds the flags that would speed up the arithmetic."""
    job = side_by_side(workers)
    total = job.seconds or 1.0
    line = f"data {job.data_s / total:.0%}, compute {job.compute_s / total:.0%}, network {job.network_s / total:.0%}"
    waits = [worker.network_s for worker in workers]
    if config.kv_store == "dist_async":
        slowest, link_s = min(range(len(workers)), key=lambda n: workers[n].speed), job.network_s
    else:
        # The others wait for the slowest, so only its own wait is due to the link.
        slowest, link_s = waits.index(min(waits)), min(waits)
    if len(workers) > 1:
        line += f"; slowest host {names[slowest]}"

    if len(workers) == 1:
        # Within a host the wait is for latency and for other devices, which compression doesn't shorten.
        for_link = "a larger --batch-size"
    elif config.gc_type in ("none", "fp16", "bf16", "2bit"):
        for_link = "--gc-type auto"
    else:
        for_link = (
            "a larger --batch-size" if config.kv_store == "dist_async" else "a larger --macrobatch-size"
        )
    for_data = "more cores, with --data-nthreads to match" if config.cache_size else "--cache-size 256"
    remedies = {
        "more --data-nthreads" if "data_nthreads" in config.given else for_data: max(
            w.data_s for w in workers
        ),
        for_link: link_s,
        f"a smaller --batch-size on {names[slowest]}, or --kv-store dist_async": job.network_s - link_s,
    }
    remedy, lost_s = max(remedies.items(), key=lambda item: item[1])
    if lost_s < NOTABLE * total:
        remedy = faster[0] if faster else "more devices, or a smaller --image-shape"
    return f"{line}; most likely to help: {remedy}"
