"""`rm` and `gc` on each kind of store."""

from datetime import timedelta

import pytest
from botocore.exceptions import ClientError

import orchestrator
from orchestrator.store.opening import below, open_store
from orchestrator.store.s3 import S3Store
from tests.support.command import run, run_json
from tests.support.stored_runs import cancelled, files_of, kinds_of, store_of, succeeded

pytestmark = pytest.mark.slow

S3 = "s3://a-bucket/runs?region=us-east-1"
PART = b"x" * 5000


def moved_to(office, run_id, root):
    """Make it a run of that store, without the requests of a whole training."""
    source, store = store_of(office, run_id), open_store(below(root, run_id))
    store.create()
    store.copy_from(source, {key: key for key in source.list("")})
    office.database.update(run_id, lambda stored: stored.but(store_url=store.url))
    tick(office)
    return run_id


def tick(office):
    """moto tells a key's newest version by its time, and the office's clock stands still."""
    office.set_clock(office.now + timedelta(seconds=1))


def begin_upload(s3, key):
    upload = s3.create_multipart_upload(Bucket="a-bucket", Key=key)
    s3.upload_part(Bucket="a-bucket", Key=key, UploadId=upload["UploadId"], PartNumber=1, Body=PART)


@pytest.fixture
def s3(aws):
    s3 = aws.client("s3")
    s3.create_bucket(Bucket="a-bucket")
    s3.put_bucket_versioning(Bucket="a-bucket", VersioningConfiguration={"Status": "Enabled"})
    return s3


def test_gc_shows_what_a_store_holds_and_frees_only_what_is_due_and_agreed_to(office):
    done, stopped = succeeded(office), cancelled(office, "name=stopped")
    store_of(office, stopped).put("attempts/0001/checkpoints/0000000001/files/optimizer.pt", b"x" * 3 * 2**20)
    files = [*files_of(office, done).items(), *files_of(office, stopped).items()]
    (store,) = run_json("gc")["stores"]
    assert store["bytes"] == sum(store["by_kind"].values()) == sum(size for _, size in files)
    assert store["by_kind"]["checkpoints"] == sum(size for key, size in files if "/checkpoints/" in key)
    assert [(run["id"], bool(run["expires_at"])) for run in store["largest"]] == [(stopped, False), (done, True)]
    assert store["usd_per_month"] is None
    assert run_json("gc", "--yes")["freed_bytes"] == 0

    office.set_clock(office.now + timedelta(days=31))
    before = files_of(office, done)
    assert "is due to go" in run("gc").output
    due_bytes = orchestrator.gc(delete=True).due_bytes
    assert files_of(office, done) == before
    freed = run_json("gc", "--yes")
    gone = before.keys() - files_of(office, done).keys()
    assert freed["freed_bytes"] == due_bytes == sum(before[key] for key in gone) > 0
    assert (freed["due_bytes"], "checkpoints" in kinds_of(office, stopped)) == (0, True)


def test_a_store_that_cannot_be_read_is_named_and_not_taken_for_empty(office):
    succeeded(office)
    (office.folder / "store").rename(office.folder / "unmounted")
    inventory = run_json("gc")
    assert (inventory["stores"], list(inventory["unread"])) == ([], [(office.folder / "store").as_uri()])


def test_on_s3_earlier_versions_and_unfinished_uploads_go_too_and_only_the_runs_own(office, s3):
    run_id = moved_to(office, succeeded(office), S3)
    store = store_of(office, run_id)
    store.put("attempts/0001/heartbeat.json", store.get("attempts/0001/heartbeat.json"))
    pruned = f"runs/{run_id}/attempts/0001/checkpoints/0000000020/files/optimizer.pt"
    s3.put_object(Bucket="a-bucket", Key=pruned, Body=PART)
    tick(office)
    s3.delete_object(Bucket="a-bucket", Key=pruned)
    begin_upload(s3, f"runs/{run_id}/attempts/0001/checkpoints/0000000120/files/optimizer.pt")
    neighbour = f"runs/{run_id}x/attempts/0001/result/files/weights"
    s3.put_object(Bucket="a-bucket", Key=neighbour, Body=PART)
    begin_upload(s3, neighbour)

    (usage,) = orchestrator.gc().stores
    listed = files_of(office, run_id)
    hidden = 2 * len(PART) + listed["attempts/0001/heartbeat.json"]
    assert (usage.by_kind["leftovers"], usage.by_kind["other"]) == (hidden + len(PART), len(PART))
    assert usage.usd_per_month == pytest.approx(0.023 * usage.bytes / 2**30)
    assert "a month at S3 Standard's list price in us-east-1" in run("gc").output

    (removed,) = orchestrator.rm(run_id).runs
    left = files_of(office, run_id)
    assert removed.freed_bytes == hidden + sum(size for key, size in listed.items() if key not in left)
    assert (removed.left_bytes, removed.unknown) == (0, ())
    versions = s3.list_object_versions(Bucket="a-bucket")
    assert {version["Key"] for version in versions["Versions"]} == {
        neighbour,
        *(f"runs/{run_id}/{key}" for key in left),
    }
    assert "DeleteMarkers" not in versions
    assert [upload["Key"] for upload in s3.list_multipart_uploads(Bucket="a-bucket")["Uploads"]] == [neighbour]


def deny(monkeypatch, is_denied):
    client = S3Store._client.fget

    def refuse(model, params, **_):
        if is_denied(model.name, params):
            raise ClientError({"Error": {"Code": "AccessDenied"}}, model.name)

    def denying(store):
        client(store).meta.events.register("before-parameter-build.s3", refuse, unique_id="deny")
        return client(store)

    monkeypatch.setattr(S3Store, "_client", property(denying))


def test_versions_that_a_bucket_keeps_are_not_called_freed(office, s3, monkeypatch):
    run_id = moved_to(office, succeeded(office), S3)
    deny(monkeypatch, lambda name, params: "VersionId" in params)
    result = run("rm", run_id, "--yes")
    assert "which are still billed" in result.output
    assert "freed 0 B" in result.output


def test_what_a_login_may_not_list_is_said_to_be_unknown(office, s3, monkeypatch):
    run_id = moved_to(office, succeeded(office), S3)
    deny(monkeypatch, lambda name, params: name in {"ListObjectVersions", "ListMultipartUploads"})
    assert "may not list earlier versions or unfinished uploads" in run("rm", run_id, "--yes").output
    assert kinds_of(office, run_id) == {"records"}


@pytest.mark.parametrize("service", ["hub", "aws"])
def test_the_hub_and_other_s3_services_are_freed_and_get_no_price(office, request, service):
    fake = request.getfixturevalue(service)
    root = "hf://buckets/acme/runs" if service == "hub" else f"s3://a-bucket/runs?endpoint={fake.url}"
    removed, expired = (moved_to(office, succeeded(office, f"name={name}"), root) for name in "ab")
    assert "No price is known" in run("gc").output
    assert orchestrator.rm(removed).freed_bytes > 10_000
    office.set_clock(office.now + timedelta(days=31))
    assert orchestrator.gc(free=True).freed_bytes
    assert (kinds_of(office, removed), kinds_of(office, expired)) == (
        {"records"},
        {"records", "results", "code", "logs"},
    )
