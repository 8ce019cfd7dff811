"""What a site file says: the model, the cameras, and where events go."""

from __future__ import annotations

import ipaddress
import os
import unicodedata
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast
from urllib.parse import SplitResult, urlsplit

from edgedet.box_filter import ClassNames, Thresholds, read_thresholds
from edgedet.errors import EdgedetError
from edgedet.media.addresses import escape_login, is_pipeline, is_url, redact
from edgedet.serve.sections import Section, blame, read_yaml
from edgedet.tracking.counter import Anchor, require_anchor
from edgedet.tracking.geometry import Line, Shape, Zone

MAX_NAME = 200  # Characters.
MAX_SHAPES = 100  # Of one camera.
_MAX_CAMERAS = 256
_CAMERA_KEYS = ("source", "fps", "classes", "score_thr", "anchor", "lines", "zones", "loop")
_SITE_KEYS = ("name", "model", "device", "backend", "cameras", "web", "storage", "mqtt", "webhook")


@dataclass(frozen=True, kw_only=True)
class CameraSettings:
    name: str
    source: str = field(repr=False)
    shown_source: str  # With no secret, and with ${NAMES} not filled in.
    secrets: tuple[str, ...] = field(default=(), repr=False)  # What was filled in.
    fps: float | None = None
    classes: ClassNames | None = None
    score_thr: Thresholds | None = None
    anchor: Anchor = "center"
    shapes: tuple[Shape, ...] = ()
    loop: bool = False  # Whether a video file starts again at its end.


@dataclass(frozen=True, kw_only=True)
class WebSettings:
    host: str = "127.0.0.1"
    port: int = 8080
    secrets: tuple[str, ...] = field(default=(), repr=False)  # The password and the token.
    hosts: tuple[str, ...] = ()  # Further names under which it is reached.
    max_viewers: int = 16

    def __post_init__(self) -> None:
        if not (self.secrets or is_loopback(self.host)):
            raise EdgedetError(
                f"Other machines can reach web.host {self.host}, so it needs a password. Set "
                "web.password or web.token, or the environment variable EDGEDET_PASSWORD."
            )


@dataclass(frozen=True, kw_only=True)
class Retention:
    days: float
    megabytes: float


@dataclass(frozen=True, kw_only=True)
class StorageSettings:
    folder: Path
    events: Retention = Retention(days=90, megabytes=500)
    snapshots: Retention = Retention(days=7, megabytes=500)


@dataclass(frozen=True, kw_only=True)
class MqttSettings:
    host: str
    port: int
    topic: str = "edgedet"
    username: str = field(default="", repr=False)
    password: str = field(default="", repr=False)
    tls: bool = False
    ca_file: Path | None = None


@dataclass(frozen=True, kw_only=True)
class WebhookSettings:
    url: SplitResult = field(repr=False)
    token: str = field(default="", repr=False)
    ca_file: Path | None = None


@dataclass(frozen=True, kw_only=True)
class Site:
    name: str
    model: str
    cameras: tuple[CameraSettings, ...]
    web: WebSettings
    storage: StorageSettings
    device: str = "auto"
    backend: str | None = None
    mqtt: MqttSettings | None = None
    webhook: WebhookSettings | None = None


def read_site(path: Path) -> Site:
    """Read a site file. Its relative paths start from its own folder.

    Raises:
        EdgedetError: Names the file, and the key or line of the first mistake.
    """
    with blame(redact(str(path))):
        data = Path(f"{path.stem}.data")
        return make_site(read_yaml(path), path.absolute().parent, data)


def make_site(values: Any, folder: Path, data: Path) -> Site:
    """Return the site that a file's `values` describe. `data` is the default storage folder."""
    site = Section(values, "", *_SITE_KEYS)
    model, cameras = site.text("model"), site.section("cameras")
    if not 0 < len(cameras.values) <= _MAX_CAMERAS:
        raise site.error("cameras", f"must name 1 to {_MAX_CAMERAS} cameras, each with a source.")
    storage = site.section("storage", "folder", "events", "snapshots")
    defaults = StorageSettings(folder=_path(folder, storage.text("folder", str(data))))
    return Site(
        name=site.text("name", "edgedet"),
        # What is no file may be the name of a pretrained model.
        model=str(_path(folder, model)) if os.path.exists(_path(folder, model)) else model,
        device=site.text("device", "auto"),
        backend=site.text("backend", "") or None,
        cameras=tuple(_camera(cameras, name, folder) for name in cameras.values),
        web=_web(site),
        storage=replace(
            defaults,
            events=_retention(storage, "events", defaults.events),
            snapshots=_retention(storage, "snapshots", defaults.snapshots),
        ),
        mqtt=_mqtt(site, folder) if "mqtt" in site else None,
        webhook=_webhook(site, folder) if "webhook" in site else None,
    )


def require_name(name: str) -> None:
    """Refuse a name of a camera, line or zone that an address or a topic could not carry."""
    unprintable = any(unicodedata.category(letter) in ("Cc", "Cs") for letter in name)
    if unprintable or name.strip() in ("", ".", "..") or len(name) > MAX_NAME:
        raise EdgedetError(f"A name must be one line of 1 to {MAX_NAME} characters, not only dots.")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _path(folder: Path, text: str) -> Path:
    return folder / os.path.expanduser(text)


def _camera(cameras: Section, name: str, folder: Path) -> CameraSettings:
    given, where = cameras.values[name], cameras.path_of(name)
    camera = Section({"source": given} if isinstance(given, str) else given, where, *_CAMERA_KEYS)
    source = camera.text("source")
    is_address = is_url(source) or is_pipeline(source) or redact(source) != source
    if os.path.exists(_path(folder, source)) or not (is_address or source.isdecimal()):
        source = str(_path(folder, source))
    anchor = camera.text("anchor", "center")
    with blame(where):
        require_name(name)
    with blame(f"{where}.anchor"):
        require_anchor(anchor)
    classes = camera.texts("classes")
    shapes = (*_shapes(camera, "lines", Line), *_shapes(camera, "zones", Zone))
    if len(shapes) > MAX_SHAPES:
        raise cameras.error(name, f"has more than {MAX_SHAPES} lines and zones.")
    return CameraSettings(
        name=name,
        source=source,
        shown_source=redact(camera.values["source"]),
        secrets=camera.filled_in("source"),
        fps=camera.number("fps", 0, 0.001, 1000) or None,
        classes=(classes[0] if len(classes) == 1 else classes) if "classes" in camera else None,
        score_thr=_thresholds(camera),
        anchor=cast("Anchor", anchor),
        shapes=shapes,
        loop=camera.flag("loop", False),
    )


def _thresholds(camera: Section) -> dict[str, float]:
    if isinstance(camera.values.get("score_thr"), dict):
        by_class = camera.section("score_thr")
        return {
            name: by_class.number(name, 0, 0, 1) for name in by_class.values if name in by_class
        }
    text = camera.text("score_thr", "")
    with blame(camera.path_of("score_thr")):
        return read_thresholds(text or None)


def _shapes(camera: Section, key: str, kind: type[Shape]) -> list[Shape]:
    named, shapes = camera.section(key), []
    for name, points in named.values.items():
        parts = points if isinstance(points, list) else [points]
        flat = [each for part in parts for each in (part if isinstance(part, list) else [part])]
        with blame(named.path_of(name)):
            require_name(name)
            shapes.append(kind(name, ",".join(each if type(each) is str else "?" for each in flat)))
    return shapes


def _web(site: Section) -> WebSettings:
    web = site.section("web", "host", "port", "password", "token", "hosts", "max_viewers")
    for key in ("password", "token"):
        if key in web.values and key not in web:
            raise web.error(key, "is empty. Put quotes around one that starts with # or !.")
    secrets = web.text("password", os.environ.get("EDGEDET_PASSWORD", "")), web.text("token", "")
    return WebSettings(
        host=web.text("host", WebSettings.host),
        port=web.whole("port", WebSettings.port, 0, 65535),
        secrets=tuple(filter(None, secrets)),
        hosts=tuple(host.lower() for host in web.texts("hosts")),
        max_viewers=web.whole("max_viewers", WebSettings.max_viewers, 1, 200),
    )


def _retention(storage: Section, key: str, default: Retention) -> Retention:
    limits = storage.section(key, "days", "megabytes")
    may_be_off = key == "snapshots"
    return Retention(
        days=limits.number("days", default.days, 0 if may_be_off else 0.0001, 36500),
        megabytes=limits.number("megabytes", default.megabytes, 0 if may_be_off else 0.2, 1e6),
    )


def _mqtt(site: Section, folder: Path) -> MqttSettings:
    mqtt = site.section("mqtt", "host", "port", "topic", "username", "password", "tls", "ca_file")
    host, topic = mqtt.text("host"), mqtt.text("topic", MqttSettings.topic).rstrip("/")
    if "/" in host or "@" in host or host.count(":") == 1:
        raise mqtt.error("host", "must be only a name or an IP address. The port has its own key.")
    if not topic or not topic.isprintable() or set(topic) & set("+#"):
        raise mqtt.error("topic", "must be a topic with no + or #.")
    if "password" in mqtt and "username" not in mqtt:
        raise mqtt.error("username", "is missing, and the password needs it.")
    tls = mqtt.flag("tls", "ca_file" in mqtt)
    return MqttSettings(
        host=host,
        port=mqtt.whole("port", 8883 if tls else 1883, 1, 65535),
        topic=topic,
        username=mqtt.text("username", ""),
        password=mqtt.text("password", ""),
        tls=tls,
        ca_file=_ca_file(mqtt, folder),
    )


def _webhook(site: Section, folder: Path) -> WebhookSettings:
    given = site.values["webhook"]
    values = {"url": given} if isinstance(given, str) else given
    webhook = Section(values, "webhook", "url", "token", "ca_file")
    try:
        url = urlsplit(escape_login(webhook.text("url")))
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise webhook.error("url", "must be an address that starts with http:// or https://.")
    token = webhook.text("token", "")
    if not (token.isascii() and token.isprintable()):
        raise webhook.error("token", "must be one line of ASCII.")
    return WebhookSettings(url=url, token=token, ca_file=_ca_file(webhook, folder))


def _ca_file(section: Section, folder: Path) -> Path | None:
    if "ca_file" not in section:
        return None
    if not (file := _path(folder, section.text("ca_file"))).is_file():
        raise section.error("ca_file", f"names {file}, which does not exist.")
    return file
