"""Stored events: totals, limits, queries, and the pinned version 1."""

import csv
import io
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
from benchmarks.site_parts import wait_for
from serve.sites import event

from edgedet.box_filter import BoxFilter
from edgedet.errors import EdgedetError
from edgedet.serve import queries, recorder
from edgedet.serve.camera import Camera
from edgedet.serve.site import CameraSettings, Retention, StorageSettings
from edgedet.serve.store import Store
from edgedet.tracking.geometry import Line

DAY = 86400


def opened(folder, **limits):
    return closing(Store(StorageSettings(folder=folder, **limits)))


def find(folder, **query):
    return queries.find_events(folder, queries.read_query(query.items(), oldest_first=True), 10**6)


def prune(store):
    while store.prune():
        pass


def camera(store, *shapes):
    settings = CameraSettings(name="door", source="", shown_source="", shapes=shapes)
    return Camera(settings, BoxFilter(["person"]), store)


def test_totals_and_ids_outlive_their_events(tmp_path):
    with opened(tmp_path) as store:
        store.add([(event(age=91 * DAY, id=9), b"old"), (event(age=8 * DAY), b"last week")])
        prune(store)
        assert [(each["seq"], "snapshot" in each) for each in find(tmp_path)] == [(2, False)]
    with opened(tmp_path, events=Retention(days=1, megabytes=1)) as store:
        prune(store)
        assert not find(tmp_path)
    with opened(tmp_path) as store:
        assert store.add([(event(), None)])[0]["seq"] == 3
        assert store.totals() == [("door", "gate", "in", "person", 3)]
        assert store.camera("door") == (9, False)


def test_age_spares_what_a_receiver_has_not_confirmed(tmp_path):
    with opened(tmp_path) as store:
        store.add_receiver("mqtt")
        store.add([(event(age=100 * DAY), None)] * 3)
        store.confirm("mqtt", 1)
        prune(store)
        assert [seq for seq, *_ in store.unsent("mqtt", 10)] == [2, 3]
        assert [each["seq"] for each in find(tmp_path)] == [2, 3]


def test_the_files_stay_within_their_sizes_and_keep_the_newest(tmp_path):
    limit = Retention(days=1, megabytes=0.3)
    with opened(tmp_path, events=limit, snapshots=limit) as store:
        store.add_receiver("mqtt")
        store.add([(event(), bytes(5000))] * 2000)
        prune(store)
        kept = find(tmp_path)
        assert store.lost == 2000 - len(kept)
    assert [each["seq"] for each in kept] == list(range(2001 - len(kept), 2001))
    assert "snapshot" in kept[-1]
    assert "snapshot" not in kept[0]
    for name in ("events.db", "snapshots.db"):
        assert 200_000 < (tmp_path / name).stat().st_size <= 300_000


def test_a_visit_that_a_kill_left_open_is_closed(tmp_path):
    with opened(tmp_path) as store:
        store.add([(event("enter", age=60), None), (event("enter", id=2), None)])
        store.add([(event("exit", id=2), None)])
        store.note_alive()
    for _ in range(2):
        with opened(tmp_path):
            exits = find(tmp_path, event="exit")
            assert [each["id"] for each in exits] == [2, 1]
            assert exits[1]["seconds"] >= 59.99


def test_events_wait_while_the_disk_is_full(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "_UPKEEP_S", 0.05)
    with opened(tmp_path) as store, closing(recorder.Recorder(store)) as writer:
        store._rows("PRAGMA max_page_count = 1")
        writer.add([event(id=index) for index in range(500)], None)
        assert "full" in wait_for(lambda: writer.problem)
        store._rows("PRAGMA max_page_count = 10000")
        wait_for(lambda: not writer.problem)
    assert [each["id"] for each in find(tmp_path)] == list(range(500))


def test_a_folder_that_is_in_use_foreign_or_newer_is_left_alone(tmp_path):
    with opened(tmp_path), pytest.raises(EdgedetError, match="Another service"):
        opened(tmp_path)
    for change, message in [("user_version = 2", "Upgrade"), ("application_id = 0", "not write")]:
        with closing(sqlite3.connect(tmp_path / "events.db")) as db:
            db.execute(f"PRAGMA {change}")
        before = (tmp_path / "events.db").read_bytes()
        with pytest.raises(EdgedetError, match=message):
            opened(tmp_path)
        assert (tmp_path / "events.db").read_bytes() == before


def test_the_later_of_the_page_and_the_file_wins(tmp_path):
    a, b, c = (Line(name, [0, 0, 9, 9]) for name in "abc")
    with opened(tmp_path) as store:
        edited = camera(store, a, b, c)
        for name in "abd":
            edited.set_shape("line", name, [5, 5, 7, 7])
        edited.set_shape("line", "c", None)
        moved = Line("b", [1, 1, 3, 3])
        expected = {Line("a", [5, 5, 7, 7]), Line("d", [5, 5, 7, 7])}
        assert set(camera(store, a, moved, c).shapes.values()) == {*expected, moved}
        assert set(camera(store, a, b, c).shapes.values()) == {*expected, b}


def test_history_and_time_filters(tmp_path):
    times = ["09:00:00.000", "09:00:59.999", "09:02:00.000", "09:03:00.000"]
    with opened(tmp_path) as store:
        store.add([(event(utc=f"2027-01-02T{each}+00:00"), None) for each in times])
        store.add([(event("enter", utc="2027-01-02T09:01:30.000+00:00"), None)])
    span = {"since": "2027-01-02T10:00:00 01:00", "until": "2027-01-02T09:03:00Z"}
    line, zone = queries.history(tmp_path, queries.read_query([*span.items(), ("step", "60")]))[
        "series"
    ]
    assert (line["in"], line["out"], zone["visits"]) == ([2, 0, 1], [0, 0, 0], [0, 1, 0])
    assert [each["seq"] for each in find(tmp_path, **span, event="cross")] == [1, 2, 3]
    assert not find(tmp_path, since=time.strftime("2100-%m-01"))


def test_names_stay_text_in_csv():
    text = queries.as_csv([event(name='=1+1,"x"', camera="-é", seconds=-1.0)]).decode()
    (row,) = csv.DictReader(io.StringIO(text), queries.CSV_COLUMNS)
    assert (row["name"], row["camera"], row["seconds"]) == ('\'=1+1,"x"', "'-é", "-1.0")


def test_a_version_1_folder_opens_whole(tmp_path):
    folder = shutil.copytree(Path(__file__).parents[1] / "stored/version1.data", tmp_path / "data")
    with opened(folder) as store:
        events = find(folder)
        assert [each["event"] for each in events] == ["cross", "enter", "exit", "camera_down"]
        assert events[0]["utc"] == "2027-01-02T09:00:00.000+00:00"
        assert events[0]["event_id"] == f"{store.site_id}-1"
        assert queries.find_snapshot(folder, 1).startswith(b"\xff\xd8")
        assert set(store.totals()) == {
            ("door", "gate", "in", "person", 1),
            ("door", "table", "visits", "person", 1),
            ("door", "table", "seconds", "person", 1.5),
        }
        assert store.camera("door") == (7, True)
        assert list(camera(store).shapes.values()) == [Line("gate", [64, 96, 64, 0])]
        store.add_receiver("mqtt")
        assert [seq for seq, *_ in store.unsent("mqtt", 10)] == [3, 4]
        assert store.add([(event(), None)])[0]["seq"] == 5
