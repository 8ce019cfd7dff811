"""A Mosquitto broker with a subscriber, and a webhook's receiver, on loopback."""

import getpass
import json
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from benchmarks.site_parts import free_port, is_listening, wait_for
from paho.mqtt.client import CallbackAPIVersion, Client

needs_mosquitto = pytest.mark.skipif(not shutil.which("mosquitto"), reason="needs mosquitto")


class Mosquitto:
    """Its subscriber's session outlives a restart, so it gets all that the broker accepted."""

    def __init__(self, folder, settings=""):
        self.port, self.events, self.topics = free_port(), [], []
        self._config = folder / "mosquitto.conf"
        self._config.write_text(
            f"listener {self.port} 127.0.0.1\nallow_anonymous true\nuser {getpass.getuser()}\n"
            f"persistence true\npersistence_location {folder}/\nlog_dest none\n{settings}"
        )

    def __enter__(self):
        self.start()
        subscribed = threading.Event()
        self._client = client = Client(CallbackAPIVersion.VERSION2, "test", clean_session=False)
        client.on_connect = lambda *_: client.subscribe("edgedet/events/+", qos=1)
        client.on_subscribe = lambda *_: subscribed.set()
        client.on_message = self._take
        client.reconnect_delay_set(1, 1)
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        assert subscribed.wait(60)
        return self

    def __exit__(self, *exception):
        self._client.disconnect()
        self._client.loop_stop()
        self.stop()

    def start(self):
        self._process = subprocess.Popen(["mosquitto", "-c", self._config])
        wait_for(lambda: is_listening(self.port))

    def stop(self):
        self._process.terminate()
        self._process.wait()

    def _take(self, _client, _data, message):
        self.topics.append(message.topic)
        self.events.append(json.loads(message.payload))


class Hook(HTTPServer):
    """Answers with `status`, and keeps the events that it accepted."""

    def __init__(self, status=204):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.status, self.events, self.requests = status, [], []
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        event = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.status
        self.server.requests.append((self.path, self.headers))
        if status < 300:
            self.server.events.append(event)
        self.send_response(status)
        self.send_header("Location", "/moved")
        self.end_headers()

    def log_message(self, *_):
        pass


def first_copies(events):
    """Return the events without the repeats that "at least once" allows."""
    return list({event["event_id"]: event for event in events}.values())


def as_sent(events):
    return [{key: value for key, value in event.items() if key != "snapshot"} for event in events]
