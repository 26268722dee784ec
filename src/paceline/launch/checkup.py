"""What `paceline doctor` runs on each host, in a process of its own because it imports torch.

Usage: python -m paceline.launch.checkup [DATA_PATH ...]. Prints a line of JSON per finding.
"""

import json
import os
import shutil
import sys

from paceline.launch import machine

MARK = "PACELINE FINDING "


def report(topic: str, ok: bool, text: str, **more: object) -> None:
    print(MARK + json.dumps({"topic": topic, "ok": ok, "text": text, **more}), flush=True)


def check_data(path: str) -> None:
    try:
        if os.path.isdir(path):
            amount = f"{len(os.listdir(path))} entries"
        else:
            with open(path, "rb") as file:
                file.read(1)
            amount = f"{os.path.getsize(path)} bytes"
    except OSError as error:
        fix = "Copy or mount it there, or launch with --sync-dst-dir."
        report("data", False, f"can't read {os.path.abspath(path)}: {error.strerror}. {fix}")
    else:
        empty = amount.startswith("0 ")
        report(
            "data",
            not empty,
            f"{path} has {amount}{'. Copy or mount it again.' * empty}",
            path=path,
            amount=amount,
        )


def check_devices() -> None:
    try:
        import torch
    except Exception as error:
        report(
            "devices",
            False,
            f"can't import torch: {error}. Install it there, or load its libraries with --setup.",
        )
        return
    devices = {"cpu": f"{machine.count_cores()} cores"}
    devices |= {f"cuda:{index}": "" for index in range(torch.cuda.device_count())}
    devices |= {"mps": "Apple GPU"} if torch.backends.mps.is_available() else {}
    # Small whole numbers, so that every device must give exactly this at any precision.
    images, weights = (torch.arange(128).reshape(2, 4, 4, 4) % 3), (torch.arange(64).reshape(1, 4, 4, 4) % 2)
    expected = (images * weights).sum((1, 2, 3)).tolist()
    for device, name in devices.items():
        try:
            name = name or torch.cuda.get_device_name(device)
            x, w = images.to(device, torch.float32), weights.to(device, torch.float32)
            results = [torch.nn.functional.conv2d(x, w), x.flatten(1) @ w.flatten()]
            if any(result.flatten().round().tolist() != expected for result in results):
                raise ArithmeticError("it gave a wrong result")
        except Exception as error:
            fix = "Check its driver and other users with nvidia-smi, or leave it out with gpus= in the hostfile."
            report("devices", False, f"{device} failed: {str(error).partition(chr(10))[0]}. {fix}")
        else:
            report("devices", True, f"{device} ({name}) computes correctly")
    hidden = os.environ.get(machine.GPU_VARIABLE) in ("", "-1")
    if (
        not torch.cuda.device_count()
        and not hidden
        and shutil.which("nvidia-smi")
        and machine.installed_gpus()
    ):
        fix = f"Install a build of torch for this driver, and check {machine.GPU_VARIABLE}."
        report("devices", False, f"nvidia-smi lists GPUs, but torch {torch.__version__} sees none. {fix}")


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        check_data(os.path.expanduser(argument))
    check_devices()
