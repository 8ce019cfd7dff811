"""Decides who may ask: the Host and Origin checks, and the login."""

from __future__ import annotations

import hmac
import ipaddress
import socket
import time
from base64 import b64decode
from collections import Counter
from contextlib import suppress
from urllib.parse import urlsplit

from aiohttp import web

from edgedet.serve.site import WebSettings, is_loopback

_SESSION_S = 30 * 86400
_MAX_WRONG_SECRETS = 10  # From one address, in one minute.


class Access:
    """Its checks raise the HTTP error to answer with.

    Args:
        site_id: Names the cookie, since a browser shares cookies among the ports of a host.
        session_key: Signs cookies, together with the secrets. A new password ends all sessions.
    """

    def __init__(self, settings: WebSettings, site_id: str, session_key: str) -> None:
        self.login_required = bool(settings.secrets)
        self._settings = settings
        self._key = session_key.encode()
        self._digests = [self._sign(secret) for secret in settings.secrets]
        self._cookie = f"edgedet-{site_id}"
        self._names = {"localhost", settings.host.lower(), *map(_hostname, settings.hosts)}
        if self.login_required:
            own = socket.gethostname().lower()
            self._names |= {own, f"{own}.local"}
        self._wrong: Counter[str | None] = Counter()
        self._wrong_until = 0.0

    def require_own_site(self, request: web.Request) -> None:
        """Refuse what another site's page sent, also through a name that it pointed at us."""
        host = request.headers.get("Host", "").lower()
        if not self._is_ours(_hostname(host)):
            raise web.HTTPForbidden(
                text="This host name is not the service's. Add it to web.hosts."
            )
        origin = request.headers.get("Origin")
        own_origins = (host, *self._settings.hosts)  # A proxy may pass on a Host of its own.
        foreign = origin is not None and origin.lower().partition("://")[2] not in own_origins
        # A browser sends no Origin for a picture or a script. A link to the page is welcome.
        if request.headers.get("Sec-Fetch-Site") in ("cross-site", "same-site"):
            is_link = request.path == "/" and request.headers.get("Sec-Fetch-Mode") == "navigate"
            foreign = foreign or not is_link
        if foreign:
            raise web.HTTPForbidden(text="Another site's page may not use this service.")

    def is_logged_in(self, request: web.Request) -> bool:
        if not self.login_required:
            return True
        expires, _, signature = request.cookies.get(self._cookie, "").partition(".")
        if signature.isascii() and hmac.compare_digest(signature, self._session(expires)):
            return int(expires) > time.time()
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() == "basic":
            with suppress(ValueError):
                return self._is_right(request, b64decode(secret).decode().partition(":")[2])
        return scheme.lower() == "bearer" and self._is_right(request, secret.strip())

    def log_in(self, request: web.Request, secret: str, response: web.Response) -> None:
        if self.login_required and not self._is_right(request, secret):
            raise web.HTTPUnauthorized(text="The password is wrong.")
        expires = str(int(time.time()) + _SESSION_S)
        response.set_cookie(
            self._cookie,
            f"{expires}.{self._session(expires)}",
            max_age=_SESSION_S,
            httponly=True,
            samesite="Strict",
            secure=request.headers.get("Origin", "").startswith("https:"),
        )

    def log_out(self, response: web.Response) -> None:
        response.del_cookie(self._cookie)

    def _is_ours(self, name: str) -> bool:
        if name in self._names or is_loopback(name):
            return True
        with suppress(ValueError):  # No other site can point an IP address at us.
            ipaddress.ip_address(name)
            return self.login_required
        return False

    def _is_right(self, request: web.Request, secret: str) -> bool:
        if time.monotonic() > self._wrong_until:
            self._wrong.clear()
            self._wrong_until = time.monotonic() + 60
        if self._wrong[request.remote] >= _MAX_WRONG_SECRETS:
            raise web.HTTPTooManyRequests(text="Too many wrong passwords. Wait for a minute.")
        given = self._sign(secret)
        if any(hmac.compare_digest(given, digest) for digest in self._digests):
            return True
        self._wrong[request.remote] += 1
        return False

    def _session(self, expires: str) -> str:
        return self._sign(" ".join([expires, *self._digests]))

    def _sign(self, text: str) -> str:
        return hmac.new(self._key, text.encode(errors="surrogatepass"), "sha256").hexdigest()


def _hostname(host: str) -> str:
    """Return a Host header without its port, or "" if it is malformed."""
    with suppress(ValueError):
        if "@" not in host:
            return urlsplit(f"//{host}").hostname or ""
    return ""
