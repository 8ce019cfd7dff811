"""A tensor's magnitudes over many images, in fixed memory, and the range to quantize it to."""

from __future__ import annotations

import math

import cv2
import numpy as np

from edgedet.quantize.options import Method
from edgedet.quantize.placement import LIMIT

_BINS = 4096
_PERCENTILE = 0.9999
_FIRST_SPAN = 2.0**-20  # Below any range that matters. It doubles as values arrive.
_ZERO = 1e-9  # As a share of the span, the magnitude below which a value counts as exactly 0.
_CANDIDATES = 96  # How many ranges "mse" and "entropy" try, in equal ratios.
_LEAST_COUNT = 1e-3  # Stands in for an empty level, whose logarithm would be infinite.


class Histogram:
    """Counts of |x|. Its span is a power of two, so that widening it merges whole bins."""

    def __init__(self) -> None:
        self._counts = np.zeros(_BINS)
        self._span = _FIRST_SPAN
        self.peak = 0.0

    def add(self, values: np.ndarray) -> None:
        """Count float32 values of any shape. After a NaN or infinity, only `peak` is kept."""
        magnitudes = np.abs(values).reshape(1, -1)
        self.peak = float(np.maximum(self.peak, magnitudes.max()))  # It keeps a NaN.
        if not math.isfinite(self.peak):
            return
        while self.peak >= self._span:
            merged = self._counts.reshape(-1, 2).sum(axis=1)
            self._counts = np.pad(merged, (0, _BINS - len(merged)))
            self._span *= 2
        # Exact zeros, most of what a ReLU gives, are exact in any range: they are left out.
        bounds = [self._span * _ZERO, self._span]
        self._counts += cv2.calcHist([magnitudes], [0], None, [_BINS], bounds).ravel()

    def choose(self, method: Method) -> float:
        """Return the magnitude that should become `LIMIT`. Larger values will be clipped."""
        width = self._span / _BINS
        counts = self._counts[: int(self.peak / width) + 1]
        if method == "max" or len(counts) <= LIMIT or not counts.any():
            return self.peak
        if method == "percentile":
            bins = int(np.cumsum(counts).searchsorted(counts.sum() * _PERCENTILE)) + 1
        else:
            cost = _squared_error if method == "mse" else _divergence
            spaced = np.geomspace(LIMIT + 1, len(counts), _CANDIDATES)
            candidates = np.unique(spaced.round().astype(int))
            bins = min(candidates.tolist(), key=lambda candidate: cost(counts, candidate))
        return min(bins * width, self.peak)


def _squared_error(counts: np.ndarray, bins: int) -> float:
    """Return the error of rounding inside the first `bins` bins, and of clipping beyond them."""
    step = bins / LIMIT
    rounding = counts[:bins].sum() * step**2 / 12  # The variance of an even spread over one step.
    overshoot = np.arange(len(counts) - bins) + 0.5
    clipping = counts[bins:] @ overshoot**2
    return float(rounding + clipping)


def _divergence(counts: np.ndarray, bins: int) -> float:
    """Return the Kullback-Leibler divergence of the quantized distribution from the clipped one."""
    clipped = counts[:bins].copy()
    clipped[-1] += counts[bins:].sum()
    filled = clipped > 0
    # Quantizing shares the count of each integer level evenly among that level's filled bins.
    level_of_bin = np.rint((np.arange(bins) + 0.5) * LIMIT / bins).astype(int)
    level_counts = np.bincount(level_of_bin, counts[:bins])
    filled_bins = np.maximum(np.bincount(level_of_bin, filled), 1)
    quantized = np.maximum((level_counts / filled_bins)[level_of_bin][filled], _LEAST_COUNT)
    p, q = clipped[filled] / clipped[filled].sum(), quantized / quantized.sum()
    return float(p @ np.log(p / q))
