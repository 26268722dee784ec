"""What servers and their clients share: keys, limits, and the form of a message.

A message is a JSON header followed by one frame of raw bytes per tensor.
"""

import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import zmq
from zmq.utils import z85

from paceline.errors import InputError

# Longer tensors are cut, so no frame needs more than this.
MAX_PIECE = 2**22
MAX_FRAME_BYTES = 8 * MAX_PIECE
MIN_KEY_BYTES = 16
DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float64, torch.int64)}


def read_secret() -> bytes | None:
    if "PACELINE_KEY" in os.environ:
        return bytes.fromhex(os.environ["PACELINE_KEY"])
    if not (path := os.environ.get("PACELINE_KEY_FILE")):
        return None
    try:
        secret = Path(path).read_bytes().strip()
    except OSError as error:
        raise InputError(f"can't read PACELINE_KEY_FILE, {path}: {error.strerror}.") from None
    if len(secret) < MIN_KEY_BYTES:
        raise InputError(
            f"the key in {path} is too short. Put {MIN_KEY_BYTES} or more random characters in it."
        )
    return secret


def key_pair(secret: bytes, role: str) -> tuple[bytes, bytes]:
    """The public and private CURVE keys of all servers, or of all clients, of a job."""
    private = z85.encode(hashlib.sha256(f"paceline {role} ".encode() + secret).digest())
    return zmq.curve_public(private), private


def pack(header: dict[str, Any], tensors: Sequence[torch.Tensor] = ()) -> list[Any]:
    return [
        json.dumps(header).encode(),
        *(t.cpu().contiguous().view(-1).view(torch.uint8).numpy() for t in tensors),
    ]


def unpack(frames: Sequence[zmq.Frame]) -> tuple[dict[str, Any], list[torch.Tensor]]:
    # A copy, since a frame's bytes needn't be aligned.
    payloads = [torch.from_numpy(np.frombuffer(frame.buffer, np.uint8).copy()) for frame in frames[1:]]
    return json.loads(frames[0].bytes), payloads
