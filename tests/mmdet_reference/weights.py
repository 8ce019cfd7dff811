"""Deterministic weights and images for the MMDetection reference cases."""

from __future__ import annotations

import json
import zlib
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np


def make_tensor(spec: dict[str, Any], seed: int) -> np.ndarray:
    """Fill one manifest entry with ``mean + std * noise``."""
    shape = tuple(spec["shape"])
    if spec["kind"] == "constant":
        return np.full(shape, spec["mean"], dtype=spec["dtype"])
    rng = np.random.RandomState(zlib.crc32(f"{spec.get('same_as', spec['key'])}{seed}".encode()))
    rows, size = (shape[0] if shape else 1), int(np.prod(shape))
    # Uniform noise of variance 1: unlike normal noise, it does not depend on libm.
    noise = (rng.random_sample((rows, size // rows)) - 0.5) * np.sqrt(12.0)
    if "period" in spec:  # Rows `period` apart (one class, several anchors) are alike.
        common = (rng.random_sample((spec["period"], size // rows)) - 0.5) * np.sqrt(12.0)
        common = np.tile(common, (rows // spec["period"], 1))
        noise = np.sqrt(spec["shared"]) * common + np.sqrt(1.0 - spec["shared"]) * noise
    if spec["kind"] == "centered":  # Each filter sums to zero, so features stay varied.
        noise -= noise.mean(axis=1, keepdims=True)
    values = spec["mean"] + spec["std"] * noise
    values[-1] += spec.get("last", 0.0)  # The background bias of a softmax classifier.
    return values.reshape(shape).astype(spec["dtype"])


def make_state_dict(manifest: dict[str, Any]) -> OrderedDict[str, np.ndarray]:
    """Return every tensor of a manifest, in order."""
    return OrderedDict((s["key"], make_tensor(s, manifest["seed"])) for s in manifest["tensors"])


def checksum(*arrays: np.ndarray) -> int:
    """CRC-32 of the arrays' bytes in C order, one after another."""
    crc = 0
    for array in arrays:
        crc = zlib.crc32(array.tobytes(), crc)
    return crc


def make_image(seed: int, height: int, width: int) -> np.ndarray:
    """Return a uint8 BGR image of shaded rectangles and blobs (integer arithmetic only)."""
    rng = np.random.RandomState(seed)
    y, x = np.mgrid[:height, :width].astype(np.int64)

    def draw(low: int, high: int, size: Any = None) -> Any:
        return rng.randint(low, high, size, dtype=np.int64)

    def waves(cell: int, amplitude: int) -> np.ndarray:
        grid = draw(-amplitude, amplitude + 1, (height // cell + 2, width // cell + 2, 3))
        i, j, v, u = y // cell, x // cell, (y % cell)[..., None], (x % cell)[..., None]
        top = grid[i, j] * (cell - u) + grid[i, j + 1] * u
        bottom = grid[i + 1, j] * (cell - u) + grid[i + 1, j + 1] * u
        return (top * (cell - v) + bottom * v) // (cell * cell)

    image = 120 + waves(61, 90)
    for index in range(60):
        reach = max(min(height, width) // (4 + index // 5), 7)
        dy, dx = y - draw(0, height), x - draw(0, width)
        ry, rx = draw(reach // 3, reach, 2)
        if index % 2:
            alpha = 256 * ((abs(dy) <= ry) & (abs(dx) <= rx))
        else:
            alpha = np.clip(768 - 512 * dy**2 // ry**2 - 512 * dx**2 // rx**2, 0, 256)
        image += alpha[..., None] * (draw(30, 226, 3) - image) // 256
    # Shading leaves no flat area, where neighbouring anchors would tie exactly.
    return np.clip(image + waves(23, 25), 0, 255).astype(np.uint8)


def write_checkpoint(case_dir: str | Path, out: str | Path) -> None:
    """Write the case's weights in the layout of an MMDetection checkpoint."""
    import torch

    manifest = json.loads((Path(case_dir) / "manifest.json").read_text())
    arrays = make_state_dict(manifest)
    if checksum(*arrays.values()) != manifest["crc32"]:
        raise ValueError(f"the weights made for {case_dir} do not match the manifest's crc32")
    state_dict = OrderedDict((key, torch.from_numpy(array)) for key, array in arrays.items())
    meta = {"dataset_meta": {"classes": tuple(manifest["classes"])}}
    torch.save({"meta": meta, "state_dict": state_dict}, out)
