"""Loads `edgedet serve` with RTSP cameras on loopback, and says whether it meets its targets."""

from __future__ import annotations

import argparse
import asyncio
import io
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import psutil
from PIL import Image

from benchmarks.site_parts import RtspCameras, Service, wait_for, write_clip
from edgedet.data.scenes import Scene
from edgedet.demo import EXPORTED

_FPS = 5
_BITS, _BIT_PIXELS = 7, 16  # Each frame has its number in its corner, as black and white squares.
_MAX_DELAY_S = 0.3
_MAX_EXTRA_CPU = 0.10
_MAX_GROWTH = {"MB": 10, "threads": 1, "files": 2}  # From the second quarter to the last.


def main(argv: Sequence[str] | None = None) -> int:
    """Return 1 if the target is missed."""
    checks = {"cameras": many_cameras, "cpu": against_infer, "soak": soak}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("--model", type=Path, default=EXPORTED, help="default: the demo's")
    parser.add_argument("--cameras", type=int, default=16, help="not for soak (default 16)")
    parser.add_argument("--seconds", type=float, help="to measure (default 30, and 3600 for soak)")
    parser.add_argument("--video", type=Path, help="H.264 with no B-frames, for cpu")
    text = "for cameras: send at this rate, of which 5 frames a second are looked at (default 5)"
    parser.add_argument("--sent-fps", type=int, default=_FPS, help=text)
    args = parser.parse_args(argv)
    args.model = args.model.absolute()
    args.seconds = args.seconds or (3600 if args.check == "soak" else 30)
    with tempfile.TemporaryDirectory() as scratch, RtspCameras(Path(scratch)) as cameras:
        met = checks[args.check](args, Path(scratch), cameras)
    print(f"VERDICT {args.check}: {'met' if met else 'MISSED'}", flush=True)
    return int(not met)


def many_cameras(args: argparse.Namespace, folder: Path, cameras: RtspCameras) -> bool:
    """The p99 delay, with one camera joining late and a viewer on four of them."""
    clip = _clip(folder, 360, 640, args.sent_fps)
    names = [f"cam{index}" for index in range(args.cameras)]
    site = _site(args.model, cameras, names, 360, 640)
    for camera in site["cameras"].values():
        camera["fps"] = _FPS
    _start(cameras, names[1:], clip)
    with Service(folder, site) as service:
        wait_for(lambda: service.metric("edgedet_camera_up") == len(names) - 1)
        wait_for(lambda: service.camera(names[0])["state"] == "down")
        cameras.start(names[0], clip)
        wait_for(lambda: service.camera(names[0])["state"] == "up")
        before, started = _delay_buckets(service), time.monotonic()
        dropped = service.metric("edgedet_frames_dropped_total")
        seen = asyncio.run(_delays_to_a_viewer(service, cameras, names[:4], args.seconds))
        buckets, seconds = _delay_buckets(service) - before, time.monotonic() - started
        dropped = service.metric("edgedet_frames_dropped_total") - dropped
    frames = buckets[float("inf")]
    p99 = min(bound for bound, count in buckets.items() if count >= 0.99 * frames)
    rate = frames / seconds / len(names)
    median_seen, p99_seen = np.percentile(seen, [50, 99]) * 1000
    print(f"{len(names)} cameras at {rate:.2f} fps, {frames} frames, {dropped:.0f} dropped")
    print(f"Decoded to counted: p99 at most {1000 * p99:g} ms")
    print(
        f"Sent by the camera to received by a viewer: {median_seen:.0f} ms, p99 {p99_seen:.0f} ms"
    )
    return max(p99, p99_seen / 1000) <= _MAX_DELAY_S and rate >= 0.98 * _FPS


def against_infer(args: argparse.Namespace, folder: Path, cameras: RtspCameras) -> bool:
    """CPU time with no viewer, against `infer` with the same line. They take turns, twice."""
    clip = args.video or _clip(folder, 360, 640)
    names = [f"cam{index}" for index in range(args.cameras)]
    _start(cameras, names, clip)
    site = _site(args.model, cameras, names, 360, 640)
    for camera in site["cameras"].values():
        del camera["zones"]
    infer = [sys.executable, "-m", "edgedet", "infer", str(args.model), *map(cameras.url, names)]
    infer += ["--line", "middle=320,360,320,0", "--events", str(folder / "events.jsonl")]
    ours, theirs, events = [], [], 0.0
    for _ in range(2):
        with Service(folder, site) as service:
            events -= service.metric("edgedet_events_total")
            ours.append(_cores(service.process.pid, len(names), args.seconds / 4))
            events += service.metric("edgedet_events_total")
        with subprocess.Popen(infer, stderr=subprocess.DEVNULL) as process:
            try:
                theirs.append(_cores(process.pid, len(names), args.seconds / 4))
            finally:
                process.kill()
    extra = sum(ours) / sum(theirs) - 1
    print(f"Cores used: serve {np.round(ours, 3)}, infer {np.round(theirs, 3)}: {extra:+.1%}")
    print(f"serve stored {events:.0f} events with their snapshots")
    return extra <= _MAX_EXTRA_CPU


def soak(args: argparse.Namespace, folder: Path, cameras: RtspCameras) -> bool:
    """Memory, threads and open files, while viewers come and go and a camera drops out."""
    clip, names = _clip(folder, 180, 320), ["steady", "flaky"]
    _start(cameras, names, clip)
    site = _site(args.model, cameras, names, 180, 320)
    for camera in site["cameras"].values():
        camera["fps"] = 2.5
    site["storage"] = {"events": {"days": 0.005}, "snapshots": {"megabytes": 1}}
    rng, samples, viewers = random.Random(0), [], 0
    with Service(folder, site) as service:
        process, started = psutil.Process(service.process.pid), time.monotonic()
        while (elapsed := time.monotonic() - started) < args.seconds:
            cameras.stop("flaky")
            time.sleep(2)
            cameras.start("flaky", clip)
            for _ in range(4):
                viewers += asyncio.run(_visits(service, names, rng))
            wait_for(lambda: service.metric("edgedet_viewers") == 0)
            wait_for(lambda: service.metric("edgedet_camera_up") == len(names))
            used = process.memory_info().rss / 1e6, process.num_threads(), process.num_fds()
            samples.append(dict(zip(_MAX_GROWTH, used, strict=True)))
            figures = ", ".join(f"{value:.4g} {name}" for name, value in samples[-1].items())
            stored = service.metric("edgedet_storage_bytes") / 1e6
            events = service.metric("edgedet_events_total")
            print(
                f"{elapsed:5.0f} s: {figures}; {viewers} viewers, {events:.0f} events, "
                f"{stored:.2f} MB stored",
                flush=True,
            )
        met = service.stop() == 0 and "Traceback" not in service.log.read_text()
    print(f"It ended {'cleanly' if met else 'with errors:' + service.log.read_text()[-3000:]}")
    quarter = max(len(samples) // 4, 1)
    for name, allowed in _MAX_GROWTH.items():
        values = [sample[name] for sample in samples]
        early = statistics.median(values[quarter : 2 * quarter] or values)
        late = statistics.median(values[-quarter:])
        print(f"{name}: {early:.4g} in the second quarter, {late:.4g} in the last")
        met = met and late - early <= allowed
    return met


def _clip(folder: Path, height: int, width: int, fps: int = _FPS) -> Path:
    scene, images = Scene(1007, (height, width), count=3), []
    for index in range(min(12 * fps, 2**_BITS)):
        images.append(scene.frame(index / fps / 2)[0])
        bits = 255 * (index >> np.arange(_BITS) & 1)
        images[-1][:_BIT_PIXELS, : _BITS * _BIT_PIXELS] = bits.repeat(_BIT_PIXELS)[:, None]
    return write_clip(folder / "clip.mp4", images, fps)


def _start(cameras: RtspCameras, names: Sequence[str], clip: Path) -> None:
    """Start each camera at a random moment, as real ones are not in step."""
    rng = random.Random(0)
    for name in names:
        time.sleep(rng.uniform(0, 1 / _FPS))
        cameras.start(name, clip)


def _site(
    model: Path, cameras: RtspCameras, names: Sequence[str], height: int, width: int
) -> dict[str, Any]:
    shapes = {
        "lines": {"middle": [width // 2, height, width // 2, 0]},
        "zones": {"left": [0, 0, width // 3, 0, width // 3, height, 0, height]},
    }
    return {"model": model, "cameras": {n: {"source": cameras.url(n), **shapes} for n in names}}


def _delay_buckets(service: Service) -> Counter[float]:
    buckets = Counter[float]()
    for sample in service.samples():
        if sample.name == "edgedet_frame_delay_seconds_bucket":
            buckets[float(sample.labels["le"])] += int(sample.value)
    return buckets


def _cores(pid: int, cameras: int, seconds: float) -> float:
    """Return the CPU time that a process uses in a second, once it has opened its cameras."""
    process = psutil.Process(pid)
    wait_for(lambda: sum(bool(each.raddr) for each in process.net_connections()) >= cameras)
    time.sleep(4)
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / seconds


async def _pictures(
    session: aiohttp.ClientSession, widths: dict[str, int], seconds: float, *, ack: bool = True
) -> AsyncIterator[tuple[str, bytes]]:
    """Watch cameras for a while, and yield each picture's camera and JPEG."""
    socket = await session.ws_connect("/api/live")
    await socket.send_json({"watch": widths})
    end = time.monotonic() + seconds
    async for message in socket:
        if message.type == aiohttp.WSMsgType.BINARY:
            jpeg_start = 4 + int.from_bytes(message.data[:4], "big")
            camera = json.loads(message.data[4:jpeg_start])["camera"]
            yield camera, message.data[jpeg_start:]
            if ack:
                await socket.send_json({"ack": camera})
        if time.monotonic() > end:
            break
    if ack:  # The others just hang up.
        await socket.close()


async def _delays_to_a_viewer(
    service: Service, cameras: RtspCameras, names: Sequence[str], seconds: float
) -> list[float]:
    delays = []
    async with aiohttp.ClientSession(service.url) as session:
        async for name, jpeg in _pictures(session, dict.fromkeys(names, 640), seconds):
            now, picture = time.time(), np.asarray(Image.open(io.BytesIO(jpeg)).convert("L"))
            bits = picture[_BIT_PIXELS // 2, _BIT_PIXELS // 2 :: _BIT_PIXELS][:_BITS] > 127
            delays.append(now - cameras.sent_at[name, int(bits @ (1 << np.arange(_BITS)))])
    return delays[len(names) :]  # Each camera's first picture was waiting for the viewer.


async def _visits(service: Service, names: Sequence[str], rng: random.Random) -> int:
    """Let a few viewers do what the page does. Some stall, and some leave with no goodbye."""

    async def visit() -> None:
        async with aiohttp.ClientSession(service.url, raise_for_status=True) as session:
            for path in ("site", "events", "history", "events.csv"):
                await (await session.get(f"/api/{path}")).read()
            line = f"/api/cameras/steady/lines/drawn{rng.randrange(3)}"
            await session.put(line, json={"points": [[rng.randrange(50, 250), 180], [160, 0]]})
            widths = {name: rng.choice([320, 640]) for name in names}
            async for _ in _pictures(session, widths, rng.uniform(1, 8), ack=rng.random() < 0.7):
                pass

    count = rng.randint(1, 4)
    await asyncio.gather(*(visit() for _ in range(count)))
    return count
