"""Runs the web side on a thread of its own, beside the pipeline."""

from __future__ import annotations

import asyncio
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

from aiohttp import web

from edgedet.errors import EdgedetError
from edgedet.serve.routes import Routes
from edgedet.serve.site import WebSettings
from edgedet.serve.state import SiteState

MAX_CONNECTIONS = 256
_IDLE_S = 30
_WORKERS = 3  # Threads for queries and single pictures. Further requests wait for them.


def listen(settings: WebSettings) -> socket.socket:
    """Claim the port, so that a mistake shows before the model is loaded."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family)
    except OSError as error:
        raise EdgedetError(
            f"Cannot listen on {settings.host}, port {settings.port}: "
            f"{str(error.strerror).split(' (')[0]}. Change web.host or web.port."
        ) from None


@contextmanager
def serving(state: SiteState, listener: socket.socket) -> Iterator[None]:
    """Answer on `listener` until the block ends."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(_WORKERS, "edgedet-web"))
    thread = threading.Thread(target=loop.run_forever, name="edgedet-web", daemon=True)
    thread.start()
    try:
        runner, server = asyncio.run_coroutine_threadsafe(_start(state, listener), loop).result()
        try:
            yield
        finally:
            asyncio.run_coroutine_threadsafe(_stop(runner, server), loop).result()
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


async def _start(state: SiteState, listener: socket.socket) -> tuple[web.AppRunner, asyncio.Server]:
    app = Routes(state).application()
    runner = web.AppRunner(app, access_log=None, keepalive_timeout=_IDLE_S, shutdown_timeout=1)
    await runner.setup()
    assert runner.server
    gate = partial(_Gate, runner.server)
    return runner, await asyncio.get_running_loop().create_server(gate, sock=listener)


async def _stop(runner: web.AppRunner, server: asyncio.Server) -> None:
    server.close()
    await runner.cleanup()


class _Gate(asyncio.Protocol):
    """Closes a connection that is one too many, so that cameras and the store can open files."""

    def __init__(self, server: web.Server) -> None:
        self._server = server

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        if len(self._server.connections) >= MAX_CONNECTIONS:
            transport.close()
            return
        handler = self._server()
        transport.set_protocol(handler)
        handler.connection_made(transport)
