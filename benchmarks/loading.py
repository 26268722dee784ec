"""Reading, decoding and augmenting, beside torchvision, MXNet and DALI on the same images and cores.

One table alone: python -c 'from benchmarks import loading; print(loading.first_epoch())'
"""

import io
import subprocess
import time

import psutil
from PIL import Image

from benchmarks import harness
from benchmarks.harness import (
    PACELINE,
    PEERS,
    WORK,
    peer_python,
    pinned,
    ratio,
    run,
    spread,
    table,
    take_turns,
)
from paceline.data.formats import open_source
from paceline.data.recordio import encode_record

DATA = WORK / "loading"
PHOTOS, SMALL_IMAGES, MANY = 1280, 5120, 13_000_000
ONE_THREAD = {"OMP_NUM_THREADS": 1}
COLOUR = ["--brightness", 0.4, "--contrast", 0.4, "--saturation", 0.4, "--pca-noise", 0.1]


def as_folder(name, pack, count):
    """A pack's images, repeated as needed, as class folders and as a pack of the same bytes."""
    folder = DATA / name
    if not folder.with_suffix(".rec").exists():
        source = open_source(str(harness.data_file(pack)))
        for number in range(count):
            file = folder / f"class{number % 10}/{number}.jpg"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(source.read(number % len(source)))
        run([*PACELINE, "pack", folder, folder, "--pass-through"])
    return folder


def photos(ending=""):
    return as_folder("photos", "imagenet-200.rec", PHOTOS).with_suffix(ending)


def shrunk_photos():
    if not (DATA / "shrunk.rec").exists():
        run([*PACELINE, "pack", photos(), DATA / "shrunk", "--resize", 256, "--quality", 90])
    return DATA / "shrunk.rec"


def read_test(data, out, *flags):
    return [*PACELINE, "train", "--test-io", 1, "--gpus", "", "--data-train", data, "--out", out, *flags]


def ours(data, *flags, cores=1, epochs=1):
    """Images per second: in the one epoch, or in those after the first."""
    out = harness.scratch()
    run(pinned(cores, read_test(data, out, "--data-nthreads", cores, "--num-epochs", epochs, *flags)))
    return harness.steady_speed(out, min(1, epochs - 1), "read")


def uncached(*flags, cores=1):
    """A first epoch's work on the photos, once warm, as the peers are timed."""
    return ours(photos(".rec"), "--cache", "off", *flags, cores=cores, epochs=2)


def peer(name, *arguments):
    python = PACELINE[0] if name == "torchvision" else peer_python(name)
    return harness.run_peer(pinned(1, [python, PEERS / f"loading_{name}.py", *arguments]), ONE_THREAD)


def compare(case, own_cases, peer_cases, targets):
    """A row for each pair of one of ours and a peer. `targets` goes by the pair or by the peer."""
    speeds = take_turns(own_cases | peer_cases)
    rows = [
        [
            *(own, spread(speeds[own]), other, spread(speeds[other]), ratio(speeds[own], speeds[other])),
            targets.get((own, other), targets.get(other, "")),
        ]
        for own in own_cases
        for other in peer_cases
    ]
    return f"**{case}**\n\n" + table(["Paceline", "images/s", "Beside", "images/s", "Ratio", "Target"], rows)


def first_epoch():
    peers = {
        "DALI, uint8": lambda: peer("dali", photos(".rec")),
        "MXNet, floats": lambda: peer("mxnet", photos(".rec"), "float", "plain"),
        "MXNet, uint8": lambda: peer("mxnet", photos(".rec"), "uint8", "plain"),
        "torchvision, floats": lambda: peer("torchvision", "photos", photos(), "float"),
        "torchvision, uint8": lambda: peer("torchvision", "photos", photos(), "uint8"),
    }
    return compare(
        "Original ImageNet JPEGs, first epoch, resized crop to 224 px and mirror, one core",
        {"uint8": uncached},
        peers,
        {"DALI, uint8": "1.3x", "MXNet, floats": "1.9x", "torchvision, floats": "2.2x (at least 2x)"},
    )


def later_epochs():
    def cached(form):
        return ours(photos(".rec"), "--cache-size", 256, "--cache-format", form, epochs=4)

    originals = "DALI on the originals"
    return compare(
        "Later epochs with `--cache-size 256`, one core",
        {"held as JPEG": lambda: cached("jpeg"), "held raw": lambda: cached("raw")},
        {
            originals: lambda: peer("dali", photos(".rec")),
            "DALI on shrunk files": lambda: peer("dali", shrunk_photos()),
        },
        {("held as JPEG", originals): "4x", ("held raw", originals): "12x"},
    )


def cifar():
    pack, folder = (
        harness.data_file("cifar10-train.rec"),
        as_folder("small", "cifar10-train.rec", SMALL_IMAGES),
    )
    later, floats = "later epochs", "torchvision, floats"
    return compare(
        "CIFAR-10 with pad, crop and mirror, one core. torchvision's images are decoded before its clock starts",
        {later: lambda: ours(pack, epochs=4), "first epoch, with decoding": lambda: ours(pack)},
        {
            floats: lambda: peer("torchvision", "small", folder, "float"),
            "torchvision, uint8": lambda: peer("torchvision", "small", folder, "uint8"),
        },
        {(later, floats): "10x"},
    )


def colour():
    return compare(
        "Colour jitter of 0.4 and PCA noise of 0.1, one core",
        {"uint8": lambda: uncached(*COLOUR)},
        {"MXNet, floats": lambda: peer("mxnet", photos(".rec"), "float", "colour")},
        {"MXNet, floats": "2x"},
    )


def two_threads():
    return compare(
        "Original JPEGs on two cores",
        {"two threads": lambda: uncached(cores=2)},
        {"one thread": uncached},
        {"one thread": "1.85x"},
    )


def packing():
    python = peer_python("mxnet")
    im2rec = next(python.parents[1].glob("lib/*/site-packages/mxnet/tools/im2rec.py"))

    def speed(command):
        start = time.perf_counter()
        run(pinned(2, command))
        return PHOTOS / (time.perf_counter() - start)

    def theirs(threads):
        prefix = harness.scratch() / "pack"
        prefix.with_suffix(".lst").write_text(photos(".lst").read_text())
        return speed([python, im2rec, prefix, photos(), "--resize", 256, "--num-thread", threads])

    tuned = "`im2rec.py --num-thread 2`"
    return compare(
        f"`pack --resize 256` on {PHOTOS:,} photos and two cores, whole command. im2rec.py is given its list",
        {
            "default flags": lambda: speed(
                [*PACELINE, "pack", photos(), harness.scratch() / "pack", "--resize", 256]
            )
        },
        {tuned: lambda: theirs(2), "`im2rec.py`": lambda: theirs(1)},
        {tuned: "2x"},
    )


def tiny_records(count):
    path, image = DATA / f"tiny-{count}.rec", io.BytesIO()
    Image.new("L", (8, 8)).save(image, "JPEG", optimize=True)
    block = b"".join(encode_record(label, label, image.getvalue()) for label in range(1000))
    if not path.exists() or path.stat().st_size != len(block) * (count // 1000):
        DATA.mkdir(parents=True, exist_ok=True)
        with open(path, "wb") as file:
            file.writelines([block] * (count // 1000))
    open_source(str(path))
    return path


def watch(data, steps):
    """Seconds from the command to its first batch, and the memory that it held at each report after that."""
    small_shm = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"', "sh"]
    flags = ["--batch-size", 1000, "--disp-batches", 1, "--max-steps", steps, "--pad-size", 0]
    command = pinned(1, [*small_shm, *read_test(data, harness.scratch(), *flags)])
    start, times, memory = time.perf_counter(), [], []
    with psutil.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if "Batch [" in line:
                times.append(time.perf_counter() - start)
                memory.append(process.memory_info().rss)
    if process.returncode:
        raise RuntimeError(f"{command} failed")
    # The process may have ended before its last lines were read.
    return times[0], list(filter(None, memory))


def many_records(read=300_000):
    """`read=MANY` watches a whole epoch, which takes minutes."""
    _, base = watch(tiny_records(20_000), 20)
    seconds, memory = watch(tiny_records(MANY), read // 1000)
    first, most = ((held - max(base)) / MANY for held in (memory[0], max(memory)))
    rows = [
        ["From the command to the first batch, once indexed", f"{seconds:.1f} s", "5 s"],
        ["Memory per record at the first batch", f"{first:.1f} bytes", "under 40"],
        [f"The most while reading {read:,} of them", f"{most:.1f} bytes", "the same"],
    ]
    title = f"**{MANY:,} records, one core, with a 64 MB `/dev/shm`**"
    return f"{title}\n\n" + table(["", "Measured", "Target"], rows)


def measure() -> str:
    tables = (first_epoch, later_epochs, cifar, colour, two_threads, packing, many_records)
    return "\n\n".join(make() for make in tables)
