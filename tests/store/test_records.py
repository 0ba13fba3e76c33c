from contextlib import suppress

import pytest

from orchestrator.store import streams
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.folder import FolderStore
from orchestrator.store.manifests import DamagedFolder, checkpoints, download_folder, upload_folder
from orchestrator.store.records import CheckpointRef, Control
from orchestrator.store.run_store import RunStore

REF = CheckpointRef(attempt=1, step=5)


@pytest.fixture
def store(tmp_path):
    store = FolderStore(tmp_path / "store")
    store.create()
    (tmp_path / "saved" / "ref").mkdir(parents=True)
    (tmp_path / "saved" / "ref" / "weights").write_bytes(b"weights")
    upload_folder(store, REF.prefix, tmp_path / "saved", REF.step, "job")
    return store


def test_a_checkpoint_comes_back_with_its_subfolders(store, tmp_path):
    assert download_folder(store, REF.prefix, tmp_path / "back", "job").step == 5
    assert (tmp_path / "back" / "ref" / "weights").read_bytes() == b"weights"


def test_a_checkpoint_exists_only_once_its_manifest_does(store):
    store.put(CheckpointRef(attempt=1, step=9).prefix + "files/weights", b"half")
    assert checkpoints(store) == (REF,)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("files/ref/weights", None),
        ("files/ref/weights", b"wei"),
        ("files/ref/weights", b"WEIGHTS"),
        ("manifest.json", b"{"),
    ],
)
def test_a_missing_short_or_changed_file_is_noticed(store, tmp_path, key, value):
    store.put(REF.prefix + key, value) if value else store.delete(REF.prefix + key)
    with pytest.raises(DamagedFolder):
        download_folder(store, REF.prefix, tmp_path / "back", "job")


def test_another_jobs_checkpoint_is_refused(store, tmp_path):
    with pytest.raises(DamagedFolder, match="another job"):
        download_folder(store, REF.prefix, tmp_path / "back", "other")


def test_control_records_are_appended_and_the_newest_holds(store):
    run = RunStore(store)
    for cancel in (False, False, True):
        run.announce(Control(current=None, cancel=cancel))
    assert list(store.list("control/")) == ["control/0001/000001.json", "control/0001/000002.json"]
    assert run.control().cancel


def test_a_record_from_a_newer_release_is_refused(store):
    store.put("control/0001/000001.json", b'{"format": 99}')
    with pytest.raises(StoreUnavailable, match="upgrade"):
        RunStore(store).control()


def test_a_key_that_a_machine_could_write_under_control_is_no_control_record(store):
    (run := RunStore(store)).announce(Control(current=None))
    for name in ("000009.json", "run.json"):
        store.put(f"control/9999/attempts/{name}", b'{"format": 1, "current": null, "cancel": true, "run": {}}')
    assert (run.control().cancel, run.newest_handover_key(), run.claim("me")) == (False, None, "0002-me")


def test_output_that_is_not_sent_waits_on_the_disk_and_the_last_lines_are_read_alone(store, monkeypatch):
    monkeypatch.setattr(streams, "LARGEST_CHUNK_BYTES", 50)
    writer, lines = streams.StreamWriter(store, 1, "logs"), [f"line {number}" for number in range(40)]
    for line in lines:
        writer.add(line)
    with suppress(StoreUnavailable), writer.unsent() as chunks:
        assert sum(len(chunk) for chunk in chunks.values() if isinstance(chunk, bytes)) < 50
        raise StoreUnavailable
    with writer.unsent() as chunks:
        store.put_many(chunks)
    for count in (0, 1, 9, 40, 99):
        reader = streams.StreamReader(store, 1, "logs")
        assert (reader.skip_to_last_lines(count), list(reader.new_lines())) == (
            min(count, 40),
            lines[::-1][:count][::-1],
        )


def test_a_reader_gets_each_line_once_across_chunks_and_restarts(store, monkeypatch):
    monkeypatch.setattr(streams, "CHUNK_BYTES", 20)
    reader, lines = streams.StreamReader(store, 1, "logs"), []
    for number in range(30):
        if number % 20 == 0:
            writer = streams.StreamWriter(store, 1, "logs")
        writer.add(f"line \u2028{number}")
        with writer.unsent() as chunk:
            store.put_many(chunk)
        lines += reader.new_lines() if number % 3 == 2 else []
    assert lines == [f"line \u2028{number}" for number in range(30)]
