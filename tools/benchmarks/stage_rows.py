"""Parts of a frame's time: the network, all that is around it, and decode with NMS."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median

import torch
from torch import Tensor

from benchmarks.bench import FRAME_SIZE, Bench
from benchmarks.measure import Row, agreement, compared
from benchmarks.peers import StockPipeline, load_network
from benchmarks.seeded import SCORE_THR, shift_for
from edgedet import Detections
from edgedet.cuda import driver
from edgedet.cuda.decode import Decoder, Results
from edgedet.runtime.postprocess import Postprocessor
from edgedet.spec import ModelSpec

_LAUNCHES = 20  # Between two waits for the GPU, so that the wait itself is not what is timed.


def network_against_plain(bench: Bench) -> Iterator[Row]:
    """Both run in edgedet's runtime, so only the graph differs."""
    files = bench.file("r50", bare=True), bench.file("r50", plain=True)
    with bench.open(files[0]) as ours, bench.open(files[1]) as plain:
        laps: list[list[float]] = [[], []]
        bench.time(
            lambda frame: laps[0].append(ours.backend.time_stages([frame])["network"]),
            lambda frame: laps[1].append(plain.backend.time_stages([frame])["network"]),
        )
        yield Row(
            name=f"R50: the network / a plain export, {ours.backend.name}",
            ours_ms=median(laps[0]),
            peer_ms=median(laps[1]),
            target=(">=", 1.3) if bench.on_gpu else None,
            **agreement(ours, plain, bench.frames, bench.precision),
        )


def outside_the_network(bench: Bench) -> Iterator[Row]:
    """On a GPU, a whole call on the host's clock, Python included, less the network's events."""
    with bench.open(bench.file("r50", bare=True)) as ours:
        pinned = ours.pinned_frame(*FRAME_SIZE)
        pinned[:] = bench.frames[0]
        laps: list[dict[str, float]] = []
        call_ms, _ = bench.time(
            ours, lambda frame: laps.append(ours.backend.time_stages([frame])), inputs=[pinned]
        )
        stages = {stage: median(lap[stage] for lap in laps) for stage in laps[0]}
        network_ms = stages.pop("network")
        parts = ", ".join(f"{stage} {ms:.3f}" for stage, ms in stages.items())
        yield Row(
            name=f"R50: all outside the network, from a pinned frame ({parts})",
            ours_ms=call_ms - network_ms if bench.on_gpu else sum(stages.values()),
            target=("<=", 0.35) if "H100" in ours.backend.name else None,
            **agreement(ours, lambda _: ours(bench.frames[0]), [pinned], "fp32"),
        )


def decode_and_nms(bench: Bench) -> Iterator[Row]:
    """R50's outputs for a frame, with each level's logits moved to give its share of candidates."""
    file = bench.file("r50", bare=True)
    with bench.open(file) as detector:
        spec = detector.spec
    network = load_network(file, bench.device, bench.threads)
    stock = StockPipeline(spec, network, bench.device)
    outputs = [output.contiguous().clone() for output in network(stock.prepare(bench.frames[0]))]
    levels = outputs[0].view(-1).split([k.count * len(spec.classes) for k in spec.decode.levels])
    geometry = spec.preprocess.geometry(*FRAME_SIZE)
    for wanted, limit_ms in ((1000, 0.08), (5000, 0.25)):
        for level in levels:
            level += shift_for(level, wanted // len(levels))
        count = int((outputs[0].float().sigmoid() > SCORE_THR).sum())
        decoding = _on_gpu if bench.on_gpu else _on_cpu
        with decoding(spec, outputs) as (run, result):
            ours_ms, peer_ms = bench.time(
                lambda _: run(), lambda _: stock.decode(outputs, geometry)
            )
            if bench.on_gpu:
                ours_ms /= _LAUNCHES
            pair = stock.decode(outputs, geometry), result()
        # Half logits tie, and topk breaks ties as it likes.
        verdict = compared([pair], detector, bench.precision)
        name = f"R50: decode and NMS of {count:,} candidates"
        if bench.on_gpu:
            yield Row(name=name, ours_ms=ours_ms, target=("<=", limit_ms), **verdict)
        yield Row(
            name=f"{name} / topk and batched_nms",
            ours_ms=ours_ms,
            peer_ms=peer_ms,
            target=(">=", 10) if bench.on_gpu else None,
            **verdict,
        )


_Decoding = Iterator[tuple[Callable[[], object], Callable[[], Detections]]]


@contextmanager
def _on_cpu(spec: ModelSpec, outputs: Sequence[Tensor]) -> _Decoding:
    postprocess, arrays = Postprocessor(spec.decode), [output[0].numpy() for output in outputs]

    def run() -> Detections:
        return Detections(*postprocess(arrays, spec.preprocess.geometry(*FRAME_SIZE)), spec.classes)

    yield run, run


@contextmanager
def _on_gpu(spec: ModelSpec, outputs: Sequence[Tensor]) -> _Decoding:
    """Yield what launches the kernels `_LAUNCHES` times as a graph, and what reads their result."""
    rows, device = spec.decode.selection.max_per_img, outputs[0].device
    geometry = torch.tensor([spec.preprocess.geometry(*FRAME_SIZE)], dtype=torch.float32).to(device)
    count, labels = (torch.zeros(n, dtype=torch.int32, device=device) for n in (1, rows))
    boxes, scores = torch.zeros(rows, 4, device=device), torch.zeros(rows, device=device)
    results = Results(*(tensor.data_ptr() for tensor in (count, boxes, scores, labels)))
    tensors = [driver.Tensor(x.data_ptr(), x.dtype == torch.float16) for x in outputs]
    torch.cuda.synchronize()
    gpu = driver.Gpu()
    with gpu.current():
        decoder, stream = Decoder.for_detections(gpu, spec), gpu.stream()

        def enqueue(on: int) -> None:
            decoder.run(tensors, geometry.data_ptr(), results, on)

        enqueue(int(stream))  # Loads the kernels, which a capture does not allow.
        driver.call("cuStreamSynchronize", int(stream))
        graph = gpu.capture(enqueue)
        assert graph is not None

        def run() -> None:
            for _ in range(_LAUNCHES):
                driver.call("cuGraphLaunch", graph.handle, int(stream))
            driver.call("cuStreamSynchronize", int(stream))

        def result() -> Detections:
            found = [tensor[: int(count)].cpu().numpy() for tensor in (boxes, scores, labels)]
            return Detections(found[0], found[1], found[2], spec.classes)

        try:
            yield run, result
        finally:
            gpu.close()
