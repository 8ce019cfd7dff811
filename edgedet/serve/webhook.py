"""Posts events to a web address."""

from __future__ import annotations

import json
import ssl
from base64 import b64encode
from collections.abc import Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPSConnection
from string import punctuation
from urllib.parse import quote, unquote

from edgedet.errors import EdgedetError
from edgedet.serve.delivery import TIMEOUT_S, Receiver
from edgedet.serve.site import WebhookSettings


class Webhook(Receiver):
    """One POST for each event. Only a 2xx confirms it, and a redirect is never followed."""

    name = "webhook"
    batch = 1

    def __init__(self, settings: WebhookSettings) -> None:
        self._url = url = settings.url
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        self._target = quote(target, safe=punctuation)
        self._tls = None
        if url.scheme == "https":
            self._tls = ssl.create_default_context(cafile=settings.ca_file)
        self._headers = {"Content-Type": "application/json", "User-Agent": "edgedet"}
        if settings.token:
            self._headers["Authorization"] = f"Bearer {settings.token}"
        elif url.username:
            login = unquote(f"{url.username}:{url.password or ''}").encode()
            self._headers["Authorization"] = f"Basic {b64encode(login).decode()}"

    def send(self, events: Sequence[tuple[int, str, str]]) -> None:
        for _, _, body in events:
            headers = self._headers | {"Idempotency-Key": json.loads(body)["event_id"]}
            with closing(self._connection()) as connection:
                connection.request("POST", self._target, body.encode(), headers)
                with connection.getresponse() as answer:
                    if not 200 <= answer.status < 300:
                        raise EdgedetError(f"it answered with the status {answer.status}")

    def close(self) -> None:
        """It keeps no connection between events."""

    def _connection(self) -> HTTPConnection:
        host, port = self._url.hostname or "", self._url.port
        if self._tls:
            return HTTPSConnection(host, port or 443, timeout=TIMEOUT_S, context=self._tls)
        return HTTPConnection(host, port or 80, timeout=TIMEOUT_S)
