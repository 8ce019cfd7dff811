"""Times one model, in this process.

NumPy and the back end are imported only once the clock runs, as they are part of a cold start.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import fmean, median
from time import perf_counter
from typing import TYPE_CHECKING

from edgedet.analysis.profiling.report import Latency, Profile, ProfiledLayer
from edgedet.errors import EdgedetError
from edgedet.files import PathLike
from edgedet.spec import MAX_SIDE, Size

if TYPE_CHECKING:
    import numpy as np

    from edgedet.detector import Device

MAX_RUNS = 10_000_000
_FRAMES = 8  # The frames that are held in memory, and run in turn.
_TIMED_S = 3.0
_LEAST_RUNS = 10
_SAMPLE_S = 0.2  # Between readings of the sensors.
# A GPU's clocks rise under load, and its power sensor averages over the last second.
_GPU_WARM_UP_S = 1.0
_CPU_WARM_UP_S = 0.1
_LAYER_RUNS = 10
_READ_FRAMES = 200  # The most that reading is timed on.


@dataclass(frozen=True, kw_only=True)
class ProfileOptions:
    """What to time a model on, and how. The last three are as in `Detector`."""

    source: str | None = None  # By default, generated frames of `frame_size`.
    frame_size: Size = (1080, 1920)  # Height and width.
    runs: int | None = None  # By default, as many as fit in 3 s, and at least 10.
    layers: bool = True  # Whether to time each layer too.
    score_thr: float | None = None
    device: Device = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        if self.runs is not None and not 1 <= self.runs <= MAX_RUNS:
            raise EdgedetError(f"The number of runs must be 1 to {MAX_RUNS:,}, not {self.runs}.")
        if not all(1 <= side <= MAX_SIDE for side in self.frame_size):
            raise EdgedetError(f"A frame's sides must be 1 to {MAX_SIDE}, not {self.frame_size}.")


def profile_model(path: PathLike, options: ProfileOptions | None = None) -> Profile:
    """Measure a plan, ONNX or TorchScript file.

    The cold start and the host memory are those of this process, with what it has loaded so far.
    """
    options, started = options or ProfileOptions(), perf_counter()
    import numpy as np

    from edgedet.detector import Detector

    with Detector(
        path, score_thr=options.score_thr, device=options.device, threads=options.threads
    ) as detector:
        spec, backend = detector.spec, detector.backend
        detector(np.zeros((*spec.preprocess.size, 3), np.uint8))
        cold_start_ms = (perf_counter() - started) * 1000

        from edgedet.analysis.profiling.sensors import Monitor, resident_bytes

        frames, source, read_ms = _frames(options)
        endless = cycle(frames)

        def batch() -> list[np.ndarray]:
            return list(islice(endless, spec.batch))

        for _ in _repeat(seconds=_GPU_WARM_UP_S if backend.on_gpu else _CPU_WARM_UP_S, least=2):
            detector.batch(batch())
        monitor, counts = Monitor(on_gpu=backend.on_gpu), []
        rounds = _repeat(0, options.runs) if options.runs else _repeat(_TIMED_S, _LEAST_RUNS)
        times_ms = _time(
            lambda: counts.append(sum(map(len, detector.batch(batch())))), rounds, monitor.sample
        )
        resident = resident_bytes()
        gpu_free = _gpu_free() if backend.on_gpu else None

        laps = [
            backend.time_stages(batch()) for _ in islice(_repeat(seconds=1, least=3), len(times_ms))
        ]
        stages_ms = {} if read_ms is None else {"read": read_ms * spec.batch}
        stages_ms |= {stage: median(lap[stage] for lap in laps) for stage in laps[0]}
        layers = backend.time_layers(batch(), min(len(laps), _LAYER_RUNS)) if options.layers else []

    conditions, frame_ms = monitor.conditions(), fmean(times_ms) / spec.batch
    held = sum(frame.nbytes for frame in frames)
    return Profile(
        model=str(path),
        backend=backend.name,
        precision=spec.precision,
        size=spec.preprocess.size,
        batch=spec.batch,
        source=source,
        frame_size=(frames[0].shape[0], frames[0].shape[1]),
        boxes_per_frame=fmean(counts) / spec.batch,
        runs=len(times_ms),
        cold_start_ms=cold_start_ms,
        latency_ms=summarise(times_ms),
        throughput_fps=1000 / frame_ms,
        host_memory_mb=None if resident is None else (resident - held) / 1e6,
        gpu_memory_mb=None if gpu_free is None else max(_gpu_free() - gpu_free, 0) / 1e6,
        energy_mj_per_frame=conditions.power_w and conditions.power_w * frame_ms,
        stages_ms=stages_ms,
        layers=tuple(ProfiledLayer(*layer) for layer in layers),
        conditions=conditions,
    )


def summarise(times_ms: Sequence[float]) -> Latency:
    """Each percentile is a time that was measured, so the p99 of under 100 runs is the worst."""
    ordered = sorted(times_ms)
    p50, p90, p99 = (ordered[math.ceil(len(ordered) * p / 100) - 1] for p in (50, 90, 99))
    return Latency(p50=p50, p90=p90, p99=p99, worst=ordered[-1])


def _repeat(seconds: float, least: int) -> Iterator[None]:
    """Yield at least `least` times, and until `seconds` have passed."""
    end = perf_counter() + seconds
    while least > 0 or perf_counter() < end:
        least -= 1
        yield


def _time(
    run: Callable[[], None], rounds: Iterator[None], sample: Callable[[], None]
) -> list[float]:
    """Return the milliseconds of each call of `run`.

    `sample` reads the sensors between calls: a thread would take the GIL from them, and raise p99.
    """
    times_ms, sampled = [], -math.inf
    for _ in rounds:
        if perf_counter() - sampled >= _SAMPLE_S:
            sample()
            sampled = perf_counter()
        start = perf_counter()
        run()
        times_ms.append((perf_counter() - start) * 1000)
    sample()
    return times_ms


def _frames(options: ProfileOptions) -> tuple[list[np.ndarray], str, float | None]:
    """Return frames to run, their source's name, and the milliseconds that reading one takes."""
    if options.source is None:
        from edgedet.runtime.parity.check import probe_image

        return [probe_image(*options.frame_size, seed) for seed in range(2)], "generated", None

    from edgedet.media.addresses import redact
    from edgedet.media.sources import open_source, sample_frames

    frames = [frame.image for frame in sample_frames(options.source, _FRAMES)]
    with open_source(options.source) as opened:
        marks = [perf_counter()]
        for _ in islice(zip(_repeat(seconds=1, least=2), opened, strict=False), _READ_FRAMES):
            marks.append(perf_counter())
    if not frames or len(marks) == 1:
        raise EdgedetError(f"{redact(options.source)} gave no frames. Give another source.")
    marks = marks[1:] if len(marks) > 2 else marks  # The first frame also waits for the opening.
    return frames, redact(options.source), (marks[-1] - marks[0]) * 1000 / (len(marks) - 1)


def _gpu_free() -> int:
    """Return the GPU's free bytes. What closing a model adds to them is what the model held."""
    from edgedet.cuda.driver import Gpu, driver

    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()
    with Gpu().current():
        return driver().cuMemGetInfo()[1]
