"""Publishes events to an MQTT broker."""

from __future__ import annotations

import ssl
import time
from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import quote

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

from edgedet.errors import EdgedetError
from edgedet.serve.delivery import TIMEOUT_S, Receiver
from edgedet.serve.site import MqttSettings

_KEEPALIVE_S = 30


class Broker(Receiver):
    """Each connection has a new client, so that only the store decides what is sent again."""

    name = "mqtt"
    batch = 10

    def __init__(self, settings: MqttSettings, site_id: str) -> None:
        self._settings = settings
        self._client_id = f"edgedet{site_id}"
        self._status_topic = f"{settings.topic}/status"
        self._tls = ssl.create_default_context(cafile=settings.ca_file) if settings.tls else None
        # Only from version 5 on can a broker say that it refused a message.
        self._version = MQTTProtocolVersion.MQTTv5
        self._client: Client | None = None
        self._answers: dict[int, Any] = {}  # Reason codes by message id. 0 is the connection's.

    def send(self, events: Sequence[tuple[int, str, str]]) -> None:
        client = self._client or self._connect()
        self._answers.clear()
        ids = [
            client.publish(f"{self._settings.topic}/events/{topic_level(camera)}", body, qos=1).mid
            for _, camera, body in events
        ]
        self._wait(client, lambda: self._answers.keys() >= set(ids))
        for id_ in ids:
            if self._answers[id_].is_failure:
                raise EdgedetError(f"the broker refused an event ({self._answers[id_]})")
        if not ids and not client.is_connected():
            raise EdgedetError("the connection was lost")

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            if client.is_connected():
                client.publish(self._status_topic, "offline", retain=True)
            client.disconnect()
            if link := client.socket():
                link.close()

    def _connect(self) -> Client:
        settings, answers = self._settings, self._answers
        answers.clear()
        client = Client(CallbackAPIVersion.VERSION2, self._client_id, protocol=self._version)
        self._client = client
        client.on_connect = lambda _client, _data, _flags, code, _more: answers.update({0: code})
        client.on_publish = lambda _client, _data, id_, code, _more: answers.update({id_: code})
        if settings.username:
            client.username_pw_set(settings.username, settings.password or None)
        if self._tls:
            client.tls_set_context(self._tls)
        client.will_set(self._status_topic, "offline", qos=1, retain=True)
        client.connect(settings.host, settings.port, _KEEPALIVE_S)
        self._wait(client, lambda: 0 in answers)
        if answers[0].is_failure:
            if answers[0] == "Unsupported protocol version":
                self._version = MQTTProtocolVersion.MQTTv311
            raise EdgedetError(f"the broker refused the connection ({answers[0]})")
        client.publish(self._status_topic, "online", retain=True)
        return client

    @staticmethod
    def _wait(client: Client, done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + TIMEOUT_S
        failed = client.loop(0)
        while not done():
            if failed or time.monotonic() > deadline:
                raise EdgedetError("the broker does not answer")
            failed = client.loop(0.5)


def topic_level(name: str) -> str:
    """Return a name as one level of a topic, with / + # % and unprintables percent-encoded."""
    return "".join(
        quote(letter, safe="") if letter in "/+#%" or not letter.isprintable() else letter
        for letter in name
    )
