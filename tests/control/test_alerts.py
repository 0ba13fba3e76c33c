"""Notifications, through the real Apprise to a server on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import orchestrator
from orchestrator.market.provider import Fault
from orchestrator.market.settings import settings_path
from orchestrator.run.explanation import explain
from orchestrator.store.base import StoreUnavailable
from orchestrator.store.folder import FolderStore
from orchestrator.store.records import EndReason
from tests.support.world import World


@pytest.fixture
def inbox():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(500 if self.path in server.broken else 200)
            self.end_headers()
            server.messages.append(message | {"path": self.path})

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.messages, server.broken, server.url = [], set(), f"json://127.0.0.1:{server.server_port}"
        settings_path().write_text(f"notify: {server.url}/hook\n")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def titles(inbox):
    return [each["title"].removeprefix("Run run (test) ") for each in inbox.messages]


def test_each_turn_of_a_run_is_told_once_also_across_restarts(tmp_path, inbox):
    world = World(tmp_path, limits={"budget": 0.2})
    world.look()
    world.save(90)
    world.end(EndReason.PREEMPTED)
    world.look()
    world.live(33, beating=True)
    world.restart()
    world.cloud.deletes_work = False
    world.end(EndReason.SUCCEEDED)
    world.live(10)
    world.restart()
    world.live(1)
    assert titles(inbox) == ["moved", "nears its budget", "succeeded", "left a machine unconfirmed"]
    assert "after attempt 1 (preempted)" in inbox.messages[0]["message"]


def test_a_failure_is_told_with_its_error_and_without_secrets(tmp_path, inbox):
    world = World(tmp_path, {"A_TOKEN": "planted-secret"})
    world.look()
    world.end(EndReason.USER_ERROR, "401 for planted-secret")
    world.look()
    (message,) = inbox.messages
    assert (message["type"], message["message"].endswith("401 for ***")) == ("failure", True)


def test_a_long_wait_and_the_months_budget_are_told(tmp_path, inbox):
    settings_path().write_text(f"{settings_path().read_text()}monthly_budget: 0.1\n")
    world = World(tmp_path)
    world.look()
    world.cloud.list_fault = Fault.CREDENTIALS
    world.live(28, beating=True)
    assert titles(inbox) == ["is waiting", "The month nears its budget"]


def test_a_target_that_fails_is_tried_again_alone_and_never_affects_the_run(tmp_path, inbox, caplog):
    targets = [f"{inbox.url}/good", f"{inbox.url}/${{HOOK}}", "nonsense://planted", f"{inbox.url}/${{UNSET}}"]
    settings_path().write_text(json.dumps({"notify": targets}))
    inbox.broken = {"/planted"}
    world = World(tmp_path, {"HOOK": "planted"})
    world.look()
    world.end(EndReason.SUCCEEDED)
    assert (world.look().state, world.run.settled, world.run.delivered) == ("succeeded", True, True)
    world.live(10)
    assert [each["path"] for each in inbox.messages] == ["/good", *["/planted"] * 4]
    assert (world.database.needs_controller(), "UNSET is not set" in caplog.text) == (False, True)
    assert "planted" not in caplog.text
    assert b"planted" not in b"".join(path.read_bytes() for path in tmp_path.glob("state.db*"))


def test_doctor_checks_the_targets_and_sends_only_when_asked(inbox):
    settings_path().write_text(json.dumps({"notify": [f"{inbox.url}/hook", "nonsense://x"]}))
    results = [each.result for each in orchestrator.doctor().checks if each.subject.startswith("notify")]
    assert (results, inbox.messages) == (["ok", "warning"], [])
    orchestrator.doctor(notify=True)
    assert len(inbox.messages) == 1


def test_work_that_is_not_being_saved_is_shown_while_it_is_so(tmp_path):
    world = World(tmp_path)
    world.look()
    world.beat(unsaved="the command is still writing model.pt")
    run = world.live(16, beating=True)
    assert run.message == "The work is not being saved: the command is still writing model.pt"
    assert (run.events[-1].alert, "is lost" in explain(run, world.now).advice) == ("waiting", True)
    world.beat(unsaved="")
    assert explain(world.look(), world.now).advice == "Nothing needs mending."


def test_a_machine_that_a_full_store_has_silenced_is_kept_and_counted_to_its_timer(tmp_path, monkeypatch):
    def refuse(*_):
        raise StoreUnavailable("no space left")

    world = World(tmp_path)
    world.look()
    world.save(10)
    world.look()
    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "put_many", refuse)
        assert world.live(1).message == "The work is not being saved: the store takes no writes: no space left"
        world.store.delete_heartbeat(1)
        (attempt,) = world.live(60).attempts
    assert attempt.gone(attempt.timer_at).rental.held_until == attempt.timer_at
    run = world.live(5, beating=True)
    assert (len(run.attempts), run.state, run.message) == (1, "running", "")
