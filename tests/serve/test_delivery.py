"""Events reach a real broker and a webhook, in order, whatever was down in between."""

from contextlib import closing

import pytest
from benchmarks.site_parts import wait_for
from serve.receivers import Hook, Mosquitto, first_copies, needs_mosquitto
from serve.sites import event

from edgedet.serve.delivery import Sender
from edgedet.serve.mqtt import Broker
from edgedet.serve.site import MqttSettings, StorageSettings, make_site
from edgedet.serve.store import Store
from edgedet.serve.webhook import Webhook


@pytest.fixture
def store(tmp_path):
    with closing(Store(StorageSettings(folder=tmp_path / "data"))) as opened:
        yield opened


def to_broker(broker, store):
    return closing(Sender(Broker(MqttSettings(host="127.0.0.1", port=broker.port), "a"), store))


@needs_mosquitto
def test_a_broker_gets_all_in_order_after_an_outage_and_a_restart(tmp_path, store):
    with Mosquitto(tmp_path) as broker:
        with to_broker(broker, store) as sender:
            stored = store.add([(event(camera="a/#+%é"), None)] * 3)
            wait_for(lambda: len(broker.events) == 3 and not sender.waiting)
            broker.stop()
            stored += store.add([(event(), None)] * 25)
            wait_for(lambda: sender.problem)
        broker.start()
        with to_broker(broker, store):
            wait_for(lambda: len(first_copies(broker.events)) == 28)
    assert first_copies(broker.events) == stored
    assert broker.topics[0] == "edgedet/events/a%2F%23%2B%25é"


@needs_mosquitto
def test_an_event_that_the_broker_refuses_is_not_counted_as_sent(tmp_path, store):
    (tmp_path / "acl").write_text("topic read #\n")
    with (
        Mosquitto(tmp_path, f"acl_file {tmp_path}/acl") as broker,
        to_broker(broker, store) as sender,
    ):
        store.add([(event(), None)])
        assert "Not authorized" in wait_for(lambda: sender.problem)
        assert sender.waiting == 1


@pytest.mark.parametrize("status", [500, 302])
def test_a_webhook_is_tried_until_it_accepts(tmp_path, store, status, caplog):
    with Hook(status) as hook:
        url = hook.url.replace("//", "//me:p#ss@") + "?key=hunter2"
        site = make_site({"model": "m", "cameras": {"a": "0"}, "webhook": url}, tmp_path, tmp_path)
        with closing(Sender(Webhook(site.webhook), store)) as sender:
            stored = store.add([(event(), None)] * 5)
            sender.wake()
            assert str(status) in wait_for(lambda: sender.problem)
            assert sender.waiting == 5
            hook.status = 200
            wait_for(lambda: not sender.waiting)
    assert hook.events == stored
    assert {path for path, _ in hook.requests} == {"/hook?key=hunter2"}
    headers = hook.requests[-1][1]
    assert headers["Idempotency-Key"] == stored[-1]["event_id"]
    assert headers["Authorization"] == "Basic bWU6cCNzcw=="
    assert "hunter2" not in caplog.text
