import threading
from datetime import timedelta

from orchestrator.store.folder import FolderStore
from orchestrator.store.records import Assignment, Control, NodeReport, utc_now
from orchestrator.store.run_store import TASK, RunStore
from orchestrator_training.agent import join


def run_in(folder):
    (store := FolderStore(folder)).create()
    store.put(TASK, b"{}")
    (run := RunStore(store)).announce(
        Control(current=Assignment(attempt=1, micro_batch=1, precision="fp32", on_cpu=True))
    )
    run.write_node(1, 0, NodeReport(at=utc_now()))
    return run


def test_a_node_passes_over_the_run_of_a_first_node_that_has_died(tmp_path):
    _, live, found = run_in(tmp_path / "a-dead"), run_in(tmp_path / "live"), threading.Event()

    def report():
        while not found.wait(0.02):
            live.write_node(1, 0, NodeReport(at=utc_now()))

    threading.Thread(target=report, daemon=True).start()
    try:
        assert join.find_live_run(tmp_path.as_uri()) == live.store.url
    finally:
        found.set()


def test_a_node_does_not_wait_for_ever(tmp_path, monkeypatch):
    monkeypatch.setattr(join, "PEER_TIMEOUT", timedelta(seconds=0.3))
    assert join.find_live_run((tmp_path / "absent").as_uri()) is None


def test_a_node_starts_an_agent_for_each_attempt_until_the_run_rests(tmp_path, monkeypatch):
    run, started = run_in(tmp_path), []

    def agent(arguments):
        started.append(arguments[1])
        run.announce(Control(current=run.control().current.but(attempt=2) if len(started) == 1 else None))

    monkeypatch.setattr(join, "_run_agent", agent)
    join.follow(run.store.url, ["--node=1"])
    assert started == ["1", "2"]
