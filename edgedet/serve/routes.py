"""The HTTP API, as docs/serve-api.md describes it."""

from __future__ import annotations

import asyncio
import json
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from aiohttp import web

from edgedet.errors import EdgedetError
from edgedet.serve import queries
from edgedet.serve.access import Access
from edgedet.serve.camera import Camera
from edgedet.serve.live import Viewers
from edgedet.serve.metrics import Metrics
from edgedet.serve.pictures import WIDTHS, as_jpeg
from edgedet.serve.state import SiteState

STATIC = Path(__file__).parent / "static"
_MAX_BODY_BYTES = 64 << 10
_BODY_S = 10
_CSV_PAGE = 2000  # Events in memory at a time.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob: data:; "
    "object-src 'none'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Server": "edgedet",
}

_Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Routes:
    """Make it on the event loop. Whatever may wait for the disk runs on other threads."""

    def __init__(self, state: SiteState) -> None:
        self._state = state
        self._folder = state.site.storage.folder
        self._access = Access(state.site.web, state.store.site_id, state.store.session_key)
        self._viewers = Viewers(state)
        self._metrics = Metrics(state, self._viewers)
        self._public: set[object] = set()

    def application(self) -> web.Application:
        @web.middleware
        async def guard(request: web.Request, handler: _Handler) -> web.StreamResponse:
            return await self._guard(request, handler)

        app = web.Application(middlewares=[guard], client_max_size=_MAX_BODY_BYTES)
        public = [
            web.get("/", self._file),
            web.get("/static/{file:.+}", self._file),
            web.get("/healthz", self._health),
            web.get("/api/session", self._session),
            web.post("/api/login", self._login),
            web.post("/api/logout", self._logout),
        ]
        self._public = {route.resource for route in app.add_routes(public)}
        camera = "/api/cameras/{camera:[^/]+}"
        shape = camera + "/{kind:line|zone}s/{name:[^/]+}"
        app.add_routes(
            [
                web.get("/metrics", self._prometheus),
                web.get("/api/site", self._site),
                web.get("/api/live", self._viewers.serve),
                web.get("/api/events", self._events),
                web.get("/api/events.csv", self._csv, allow_head=False),
                web.get("/api/events/{seq:[0-9]{1,18}}/snapshot.jpg", self._snapshot),
                web.get("/api/history", self._history),
                web.get(camera + "/picture.jpg", self._picture),
                web.put(shape, self._set_shape),
                web.delete(shape, self._set_shape),
            ]
        )
        app.on_response_prepare.append(_add_headers)
        app.on_shutdown.append(lambda _: self._viewers.close())
        return app

    async def _guard(self, request: web.Request, handler: _Handler) -> web.StreamResponse:
        """Every route needs a login unless it is listed as public. Errors become JSON."""
        try:
            self._access.require_own_site(request)
            is_public = request.match_info.route.resource in self._public
            if not (is_public or self._access.is_logged_in(request)):
                raise web.HTTPUnauthorized(text="Log in, or send the token as a Bearer.")
            return await handler(request)
        except web.HTTPError as error:
            status, message = error.status, error.text
        except EdgedetError as error:
            status, message = 400, str(error)
        except sqlite3.Error as error:
            status, message = 503, f"The storage failed: {error}."
        headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
        return web.json_response({"error": message}, status=status, headers=headers)

    async def _file(self, request: web.Request) -> web.StreamResponse:
        files = {file.relative_to(STATIC).as_posix(): file for file in STATIC.rglob("*.*")}
        if not (file := files.get(request.match_info.get("file", "index.html"))):
            raise web.HTTPNotFound(text="There is no such file.")
        return web.FileResponse(file, headers={"Cache-Control": "no-cache"})

    async def _health(self, request: web.Request) -> web.Response:
        health = self._state.health()
        shown = health if self._access.is_logged_in(request) else {"status": health["status"]}
        return web.json_response(shown, status=503 if health["status"] == "failing" else 200)

    async def _session(self, request: web.Request) -> web.Response:
        required, logged_in = self._access.login_required, self._access.is_logged_in(request)
        return web.json_response({"login_required": required, "logged_in": logged_in})

    async def _login(self, request: web.Request) -> web.Response:
        response = web.json_response({"logged_in": True})
        self._access.log_in(request, await _field(request, "password", str), response)
        return response

    async def _logout(self, _request: web.Request) -> web.Response:
        response = web.json_response({"logged_in": False})
        self._access.log_out(response)
        return response

    async def _prometheus(self, _request: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=await asyncio.to_thread(self._metrics.text), headers=headers)

    async def _site(self, _request: web.Request) -> web.Response:
        return web.json_response(await asyncio.to_thread(self._state.describe))

    async def _events(self, request: web.Request) -> web.Response:
        query = queries.read_query(request.query.items())
        limit = 100 if query.limit is None else query.limit
        if limit > queries.MAX_EVENTS:
            raise EdgedetError(f"limit is at most {queries.MAX_EVENTS}. Page on, or ask for CSV.")
        events = await asyncio.to_thread(queries.find_events, self._folder, query, limit)
        return web.json_response(events)

    async def _csv(self, request: web.Request) -> web.StreamResponse:
        query = queries.read_query(request.query.items(), oldest_first=True)
        left = self._state.store.last_seq if query.limit is None else query.limit
        response = web.StreamResponse()
        response.headers["Content-Type"] = "text/csv; charset=utf-8"
        response.headers["Content-Disposition"] = 'attachment; filename="events.csv"'
        await response.prepare(request)
        with suppress(ConnectionError):
            await response.write(",".join(queries.CSV_COLUMNS).encode() + b"\r\n")
            while events := await asyncio.to_thread(
                queries.find_events, self._folder, query, min(left, _CSV_PAGE)
            ):
                await response.write(await asyncio.to_thread(queries.as_csv, events))
                query, left = query.past(events[-1]["seq"]), left - len(events)
        return response

    async def _snapshot(self, request: web.Request) -> web.Response:
        seq = int(request.match_info["seq"])
        if not (jpeg := await asyncio.to_thread(queries.find_snapshot, self._folder, seq)):
            raise web.HTTPNotFound(text="This event has no snapshot, or it has expired.")
        return web.Response(body=jpeg, content_type="image/jpeg")

    async def _history(self, request: web.Request) -> web.Response:
        query = queries.read_query(request.query.items())
        return web.json_response(await asyncio.to_thread(queries.history, self._folder, query))

    async def _picture(self, request: web.Request) -> web.Response:
        width = request.query.get("width", str(WIDTHS[-1]))
        if not (width.isdecimal() and len(width) <= 5 and int(width) >= 16):
            raise EdgedetError("width must be a whole number of pixels, from 16 up.")
        if not (result := self._camera(request).latest):
            raise web.HTTPServiceUnavailable(text="This camera has sent no frame yet.")
        jpeg = await asyncio.to_thread(lambda: as_jpeg(result.frame.image, int(width)))
        return web.Response(body=jpeg, content_type="image/jpeg")

    async def _set_shape(self, request: web.Request) -> web.Response:
        camera = self._camera(request)
        kind, name = request.match_info["kind"], request.match_info["name"]
        points = await _field(request, "points", list) if request.method == "PUT" else None
        if points is None and (kind, name) not in camera.shapes:
            raise web.HTTPNotFound(text=f"This camera has no such {kind}.")
        await asyncio.to_thread(camera.set_shape, kind, name, points)
        site = await asyncio.to_thread(self._state.describe)
        return web.json_response(next(c for c in site["cameras"] if c["name"] == camera.name))

    def _camera(self, request: web.Request) -> Camera:
        if not (camera := self._state.cameras.get(request.match_info["camera"])):
            raise web.HTTPNotFound(text="There is no such camera.")
        return camera


async def _field(request: web.Request, key: str, kind: type) -> Any:
    """Return the value of `key` in a request's JSON."""
    try:
        value = json.loads(await asyncio.wait_for(request.read(), _BODY_S))[key]
    except asyncio.TimeoutError:
        raise web.HTTPRequestTimeout(text="The request's body did not arrive.") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise EdgedetError(f'The body must be a JSON object with "{key}".')
    return value


async def _add_headers(_request: web.Request, response: web.StreamResponse) -> None:
    response.headers.update(_HEADERS)
    response.headers.setdefault("Cache-Control", "no-store")
