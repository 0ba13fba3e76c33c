"""What every store must do."""

import os
import shutil

import pytest

from orchestrator.store.base import StoreUnavailable
from orchestrator.store.folder import FolderStore
from orchestrator.store.manifests import StoredFolder, copy_folder, download_folder, upload_folder
from orchestrator.store.opening import below, beside, open_store

pytestmark = pytest.mark.slow


@pytest.fixture(params=["folder", "s3", "s3-compatible", "hub"])
def place(request, tmp_path):
    """The URL of a store that does not exist yet, and a way to make it unreachable."""
    if request.param == "folder":
        return (tmp_path / "a store #1").as_uri(), lambda: shutil.rmtree(tmp_path / "a store #1")
    fake = request.getfixturevalue("hub" if request.param == "hub" else "aws")
    if request.param == "hub":
        return "hf://buckets/acme/runs", lambda: setattr(fake, "down", True)
    query = "region=eu-west-1" if request.param == "s3" else f"endpoint={fake.url}"
    return f"s3://a-bucket/runs?{query}", lambda: setattr(fake, "revoked", True)


@pytest.fixture
def store(place):
    store = open_store(below(place[0], "run"))
    store.create()
    store.create()
    return store


def test_what_is_put_can_be_read_replaced_and_deleted(store):
    assert store.get("a/b") is None
    store.put("a/b", b"one")
    assert open_store(store.url).get("a/b") == b"one"
    store.put("a/b", b"")
    assert store.get("a/b") == b""
    store.delete("a/b")
    store.delete_many(["a/b", "never/there"])
    assert store.get("a/b") is None


def test_a_listing_has_the_sizes_under_a_prefix_in_order(store, place):
    store.put_many({key: key.encode() for key in ("a/2", "a/1/x", "ab/1", "b")})
    neighbour = open_store(below(place[0], "run2"))
    neighbour.create()
    neighbour.put("a/3", b"")
    assert list(store.list("a/").items()) == [("a/1/x", 5), ("a/2", 3)]
    assert store.list("c/") == {}
    assert list(store.list("")) == ["a/1/x", "a/2", "ab/1", "b"]


def test_a_large_file_goes_in_and_out(store, tmp_path):
    (tmp_path / "in").write_bytes(weights := os.urandom(2**20) * 17)
    store.put("w", tmp_path / "in")
    assert store.get_file("w", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == weights
    assert not store.get_file("absent", tmp_path / "none")


def test_a_store_that_is_not_there_or_cannot_be_reached_is_never_empty(place, tmp_path):
    url, cut_off = place

    def every_call_fails(store):
        for call, *arguments in (
            (store.get, "a"),
            (store.get_file, "a", tmp_path / "a"),
            (store.list, "a/"),
            (store.put, "a", b""),
        ):
            with pytest.raises(StoreUnavailable):
                call(*arguments)

    every_call_fails(store := open_store(url))
    store.create()
    cut_off()
    every_call_fails(store)


def test_a_folder_is_copied_to_another_run_without_passing_through_this_computer(store, tmp_path, monkeypatch):
    (tmp_path / "in").mkdir()
    for name in ("weights", "notes"):
        (tmp_path / "in" / name).write_text(name)
    upload_folder(store, "result/", tmp_path / "in", 7, "first")
    other = open_store(beside(store.url, "run2"))
    other.create()
    assert other.can_copy_from(store)
    with monkeypatch.context() as patch:
        get_file = store.get_file
        patch.setattr(store, "get_file", lambda key, path: key.endswith(".json") and get_file(key, path))
        copy_folder(StoredFolder(store, "result/", "first"), StoredFolder(other, "model/", "second"), "weights".__eq__)
    store.delete_many(store.list(""))
    assert download_folder(other, "model/", tmp_path / "out", "second").step == 7
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["weights"]
    with pytest.raises(StoreUnavailable):
        other.copy_from(store, {"absent": "copy"})


def test_values_are_copied_from_another_kind_of_store(store, tmp_path):
    folder = FolderStore(tmp_path / "elsewhere")
    folder.create()
    folder.put("a", b"one")
    store.copy_from(folder, {"a": "b"})
    folder.copy_from(store, {"b": "c"})
    assert folder.get("c") == b"one"
