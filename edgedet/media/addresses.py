"""Stream addresses: what kind they are, and how to show them without their secrets.

No list of secret names can be complete, so whatever is not known to be harmless is hidden.
"""

from __future__ import annotations

import re
import shlex
from urllib.parse import quote, unquote

# It matches loosely, so that a mistyped address, or one that went through `Path`, is still hidden.
_SCHEME = re.compile(r"[^@?]*?\w\w:/+")
_WITHOUT_SCHEME = re.compile(r"(?![a-zA-Z]:[/\\])[^/\\]*:.*@|.*\?[\w.-]+=")
# A password may be typed as it is, so the login ends at the last @ that is not in a query's value.
_PARTS = re.compile(
    r"(?P<login>.*?@)??"
    r"(?P<host>(?:\[[\w:.%]+\]|[\w.-]*)(?::\d+)?)"
    r"(?P<rest>[/?#][^@]*|(?:/[^@=]*|\?[\w.-]+)=.*)?",
    re.DOTALL,
)
# With this "login", the address is also a valid one whose path has an @ in it.
_HOST_AND_PATH = re.compile(r"(?:\[[\w:.%]+\]|[\w.-]+)(?::\d+)?/")
_SHOWN_PROPERTIES = {"location", "uri", "device", "sensor-id", "host", "address", "port", "name"}


def is_url(address: str) -> bool:
    """Whether it starts with a scheme, such as rtsp://. A Windows drive is none."""
    return re.match(r"[a-z][a-z0-9+.-]+://", address, re.IGNORECASE) is not None


def is_pipeline(address: str) -> bool:
    """Whether it reads as a GStreamer pipeline, such as "videotestsrc ! videoflip"."""
    return re.match(r"\s*[\w-]+(src|bin\d?)(\s|!|$)", address) is not None or " ! " in address


def redact(text: str) -> str:
    """Return a source as it may be shown. The path of a file comes back unchanged.

    A URL keeps its scheme, host, port and path. Some cameras take their password in the path, so
    that ends at its first `=`. A pipeline keeps its elements and caps, and where it reads from.
    """
    return _split(text)[0]


def scrub(message: str, *addresses: str) -> str:
    """Take the secrets of `addresses` out of a message that may repeat them, whole or in part."""
    for secret in (secret for address in addresses for secret in _split(address)[1]):
        # As we pass it on, and as `Path` and `repr` change it.
        forms = {secret, unquote(secret), quote(secret, safe="%:@"), re.sub("/+", "/", secret)}
        forms |= {form.rstrip("/") for form in forms} | {repr(form)[1:-1] for form in forms}
        for form in sorted(forms, key=len, reverse=True):
            if form.endswith("@") or form.startswith(("?", "#")):
                message = message.replace(form, "")
            elif re.search("[:=]", form):  # A bare value, such as 0, may also be an innocent word.
                message = message.replace(form, "=***" if form[0] == "=" else "***")
        for quoted in re.findall(r'"([^"]+)"', message):  # GStreamer quotes what it cannot parse.
            if any(quoted in form for form in forms):
                message = message.replace(f'"{quoted}"', '"***"')
    return message


def escape_login(url: str) -> str:
    """Percent-encode a login typed as it is: its # / ? or @ would be taken for syntax."""
    scheme, slashes, remainder = url.partition("://")
    parts = _PARTS.fullmatch(remainder)
    if not parts or not parts["login"] or _HOST_AND_PATH.match(remainder):
        return url
    login = re.sub(r"%(?![0-9a-fA-F]{2})", "%25", parts["login"][:-1])
    escaped = ":".join(quote(part, safe="%") for part in login.split(":", 1))
    return f"{scheme}{slashes}{escaped}@{remainder[parts.end('login') :]}"


def _split(text: str) -> tuple[str, list[str]]:
    """Return what may be shown of `text`, and the pieces that were left out."""
    return _split_pipeline(text) if is_pipeline(text) and not is_url(text) else _split_url(text)


def _split_url(text: str) -> tuple[str, list[str]]:
    scheme = found[0] if (found := _SCHEME.match(text)) else ""
    if text.startswith("file:") or not (scheme or _WITHOUT_SCHEME.match(text)):
        return text, []
    remainder = text[len(scheme) :]
    parts = _PARTS.fullmatch(remainder)
    if parts is None:
        return f"{scheme}***", [remainder]
    login, rest = parts["login"] or "", parts["rest"] or ""
    path = re.split("[?#=]", rest)[0]
    query = rest[len(path) :]
    before = "***@" if _HOST_AND_PATH.match(login) else ""
    after = "=***" if query.startswith("=") else ""
    secrets = [piece for piece in (login, query) if len(piece) > 1]
    return f"{scheme}{before}{parts['host']}{path}{after}", secrets


def _split_pipeline(text: str) -> tuple[str, list[str]]:
    try:
        words = shlex.split(re.sub(r"\s*=\s*", "=", text))
    except ValueError:  # A quote is not closed.
        start = re.split(r"""['"\\]""", text)[0]
        return f"{_split_pipeline(start)[0]} ...", [text]
    shown, secrets = [], []
    is_first, in_caps = True, False
    for word in words:
        name, equals, value = word.partition("=")
        if is_first:
            in_caps = re.match(r"\w+/[\w.+-]+(?:[,(]|$)", word) is not None
        if word == "!" or in_caps or (is_first and re.fullmatch(r"[\w.-]+", word)):
            shown.append(word)
        elif name in _SHOWN_PROPERTIES:
            place, hidden = _split_url(value)
            shown.append(f"{name}={place}")
            secrets += hidden
        else:
            is_property = equals and re.fullmatch(r"[\w-]+", name)
            shown.append(f"{name}=***" if is_property else "***")
            secrets.append(value if is_property else word)
        is_first = word == "!"
    return " ".join(shown), secrets
