"""Reads a checkpoint without Paceline."""

import json
import re

import numpy as np
import xxhash
from checks import files_of
from safetensors.numpy import load_file


def read_checkpoint(folder, step):
    """Reads it as docs/checkpoints.md says, with the official safetensors package."""
    texts = {path.read_bytes() for path in files_of(folder, step, "manifest.json")}
    assert len(texts) == 1
    text = texts.pop()
    manifest = json.loads(text)
    assert manifest["checksum"] == xxhash.xxh3_64_hexdigest(text[:-20])
    pieces = {}
    for share in manifest["shares"]:
        copies = files_of(folder, step, share["file"])
        for path in copies:
            assert path.stat().st_size == share["size"]
            assert xxhash.xxh3_64_hexdigest(path.read_bytes()) == share["hash"]
        for name, values in load_file(copies[0]).items():
            whole, begin = re.fullmatch(r"([^[]*)(?:\[(\d+):\d+\])?", name).groups()
            flat = pieces.setdefault(whole, [])
            assert int(begin or 0) == sum(piece.size for piece in flat)
            flat.append(values.ravel())
    return manifest, {name: np.concatenate(flat) for name, flat in pieces.items()}
