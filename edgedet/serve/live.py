"""The live WebSocket. Each viewer is sent the newest of everything, whenever it is ready for more.

Nothing queues up for a viewer, and the pipeline only says that there is a new frame. So a slow
viewer gets fewer pictures, and slows nobody else.
"""

from __future__ import annotations

import asyncio
import json
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from aiohttp import WSCloseCode, WSMsgType, web

from edgedet.pipeline.protocols import FrameResult
from edgedet.serve.pictures import WIDTHS, live_message
from edgedet.serve.state import SiteState

_MIN_INTERVAL_S = 1 / 15  # Between two pictures of one camera.
_SITE_INTERVAL_S = 1
_HEARTBEAT_S = 30
_SEND_S = 30  # A viewer that takes nothing for this long is dropped.
_MAX_MESSAGE_BYTES = 64 << 10
_MAX_EVENTS = 100


class _Viewer:
    def __init__(self, socket: web.WebSocketResponse) -> None:
        self.socket = socket
        self.widths: dict[str, int] = {}  # Of the cameras that it watches.
        self.sent: dict[str, tuple[int, float]] = {}  # The last frame's index, and when it went.
        self.unconfirmed: set[str] = set()
        self.events: deque[dict[str, Any]] = deque(maxlen=_MAX_EVENTS)
        self.wake = asyncio.Event()


class Viewers:
    """All open sockets. Make it on the event loop, and close it there.

    Attributes:
        encoded: How many pictures were encoded for them.
    """

    def __init__(self, state: SiteState) -> None:
        self.encoded = 0
        self._state = state
        self._loop = asyncio.get_running_loop()
        self._viewers: set[_Viewer] = set()
        self._watched: frozenset[str] = frozenset()  # The pipeline's thread reads it.
        # The newest message by camera and width, and its frame's index.
        self._messages: dict[tuple[str, int], tuple[int, asyncio.Future[bytes]]] = {}
        # One thread, so that no number of viewers takes more than one core.
        self._encoder = ThreadPoolExecutor(1, "edgedet-encoder")
        state.frame_listeners.append(self._on_frame)
        state.recorder.listeners.append(self._on_events)

    def __len__(self) -> int:
        return len(self._viewers)

    async def serve(self, request: web.Request) -> web.WebSocketResponse:
        """Handle one socket, until either side closes it."""
        socket = web.WebSocketResponse(
            heartbeat=_HEARTBEAT_S, max_msg_size=_MAX_MESSAGE_BYTES, compress=False, timeout=1
        )
        await socket.prepare(request)
        if len(self) >= self._state.site.web.max_viewers:
            await socket.close(code=WSCloseCode.TRY_AGAIN_LATER, message=b"Too many viewers.")
            return socket
        viewer = _Viewer(socket)
        self._viewers.add(viewer)
        sending = asyncio.create_task(self._send(viewer, request))
        try:
            async for message in socket:
                if message.type != WSMsgType.TEXT or not self._obey(viewer, message.data):
                    await socket.close(code=WSCloseCode.UNSUPPORTED_DATA, message=b"Bad message.")
        finally:
            sending.cancel()
            self._viewers.remove(viewer)
            self._update_watched()
        return socket

    async def close(self) -> None:
        closing = [viewer.socket.close(code=WSCloseCode.GOING_AWAY) for viewer in self._viewers]
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(asyncio.gather(*closing), 1)
        self._encoder.shutdown()

    def _obey(self, viewer: _Viewer, text: str) -> bool:
        """Act on a client's message. Return whether it was a valid one."""
        try:
            message = json.loads(text)
            if "ack" in message:
                viewer.unconfirmed.discard(message["ack"])
            else:
                viewer.widths = {
                    name: next((width for width in WIDTHS if width >= wanted), WIDTHS[-1])
                    for name, wanted in message["watch"].items()
                    if name in self._state.cameras
                }
                viewer.sent.clear()  # Also a camera that stands still is shown in its new size.
                viewer.unconfirmed &= viewer.widths.keys()
                self._update_watched()
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
            return False
        viewer.wake.set()
        return True

    async def _send(self, viewer: _Viewer, request: web.Request) -> None:
        site_due = 0.0
        try:
            while True:
                viewer.wake.clear()
                if time.monotonic() >= site_due:
                    site_due = time.monotonic() + _SITE_INTERVAL_S
                    site = await asyncio.to_thread(self._state.describe)
                    sent = viewer.socket.send_json({"type": "site", "site": site})
                    await asyncio.wait_for(sent, _SEND_S)
                if viewer.events:
                    events = list(viewer.events)
                    viewer.events.clear()
                    sent = viewer.socket.send_json({"type": "events", "events": events})
                    await asyncio.wait_for(sent, _SEND_S)
                due = min(await self._send_pictures(viewer), site_due)
                alarm = self._loop.call_later(due - time.monotonic(), viewer.wake.set)
                await viewer.wake.wait()
                alarm.cancel()
        except (ConnectionError, asyncio.TimeoutError):
            if request.transport:
                request.transport.abort()

    async def _send_pictures(self, viewer: _Viewer) -> float:
        """Send those that are due. Return when the next that was held back will be."""
        due = float("inf")
        for name, width in viewer.widths.items():
            result = self._state.cameras[name].latest
            index, sent_at = viewer.sent.get(name, (-1, 0.0))
            if result is None or result.frame.index == index or name in viewer.unconfirmed:
                continue
            if time.monotonic() < sent_at + _MIN_INTERVAL_S:
                due = min(due, sent_at + _MIN_INTERVAL_S)
                continue
            viewer.sent[name] = result.frame.index, time.monotonic()
            viewer.unconfirmed.add(name)
            message = await asyncio.shield(self._message(result, width))
            await asyncio.wait_for(viewer.socket.send_bytes(message), _SEND_S)
        return due

    def _message(self, result: FrameResult, width: int) -> asyncio.Future[bytes]:
        """Encode a frame once for all who want it in this width."""
        frame = result.frame
        key = frame.source, min(width, frame.width)
        if key not in self._messages or self._messages[key][0] != frame.index:
            self.encoded += 1
            encoding = self._loop.run_in_executor(self._encoder, live_message, result, width)
            self._messages[key] = frame.index, encoding
        return self._messages[key][1]

    def _update_watched(self) -> None:
        self._watched = frozenset(name for viewer in self._viewers for name in viewer.widths)
        self._messages = {key: m for key, m in self._messages.items() if key[0] in self._watched}

    def _on_frame(self, camera: str, _delay: float) -> None:
        if camera in self._watched:
            self._loop.call_soon_threadsafe(self._wake, camera)

    def _wake(self, camera: str) -> None:
        for viewer in self._viewers:
            if camera in viewer.widths:
                viewer.wake.set()

    def _on_events(self, events: list[dict[str, Any]]) -> None:
        if self._viewers:
            with suppress(RuntimeError):  # The loop has just closed.
                self._loop.call_soon_threadsafe(self._offer, events)

    def _offer(self, events: list[dict[str, Any]]) -> None:
        for viewer in self._viewers:
            viewer.events.extend(events)
            viewer.wake.set()
