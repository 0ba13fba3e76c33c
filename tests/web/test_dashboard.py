import http.client
import sqlite3
from contextlib import closing
from urllib.parse import urlsplit
from urllib.request import urlopen

import pytest

import orchestrator
from orchestrator.market.provider import Machine
from orchestrator.web.routes import page_at
from tests.support.command import run
from tests.support.jobs import mistakes_of
from tests.support.office import Cloud

pytestmark = pytest.mark.slow


@pytest.fixture
def ask():
    def request(path="/", method="GET", **headers):
        with closing(http.client.HTTPConnection(urlsplit(served.url).netloc, timeout=60)) as connection:
            connection.request(method, path, headers={"Cookie": request.cookie} | headers)
            return (reply := connection.getresponse()).status, reply.read().decode()

    with orchestrator.dashboard(0) as served:
        request.port, request.served = urlsplit(served.url).port, served
        with urlopen(served.url) as opened:
            request.cookie = opened.headers["Set-Cookie"].partition(";")[0]
        yield request


@pytest.mark.parametrize("host", ["evil.example", "127.0.0.1.evil.example:80", "localhost@evil.example", ""])
def test_another_host_name_gets_nothing(ask, host):
    assert ask("/report.csv", Host=host) == (403, "Open the dashboard as 127.0.0.1 or localhost.\n")
    assert ask(Host="localhost:9999")[0] == 200


@pytest.mark.parametrize("path", ["/", "/report.json", "/runs/none", "/?token=", "/?token=%C3%A9"])
def test_without_its_token_another_user_of_the_computer_gets_nothing(ask, path):
    for cookie in ("", ask.cookie[:-1]):
        assert ask(path, Cookie=cookie) == (403, "Open the address that `orchestrate dashboard` printed.\n")


def test_a_browser_is_sent_there_through_a_file_that_only_the_user_can_read(ask):
    page = ask.served.opening_page()
    assert (ask.served.url in page.read_text(), page.stat().st_mode & 0o777) == (True, 0o600)


def test_it_only_reads(nasty, ask, home, office):
    def dump():
        with closing(sqlite3.connect(home / "state.db")) as connection:
            return list(connection.iterdump())

    going = orchestrator.launch(office.job)
    before = dump()
    paths = (
        "/",
        "/attention",
        "/costs",
        "/runs",
        f"/runs/{going.id}",
        f"/runs/{nasty[0]}/logs",
        "/sweeps",
        "/schedules",
        "/report.json",
    )
    assert {ask(path)[0] for path in paths} == {200}
    assert {ask("/", method)[0] for method in ("POST", "PUT", "DELETE")} == {405}
    assert "No controller is running" in ask()[1]
    assert (dump(), (home / "controller.pid").exists()) == (before, False)


@pytest.mark.parametrize(
    ("path", "status"),
    [("/runs/none", 404), ("/../config.yaml", 404), ("/costs?since=<b>", 400), ("/costs?by=tag:", 400)],
)
def test_a_wrong_address_is_answered(ask, path, status):
    answer = ask(path)
    assert (answer[0], "<b>'" in answer[1]) == (status, False)


def test_a_port_that_is_taken_is_named(ask):
    assert mistakes_of(orchestrator.dashboard, ask.port)[0].file == "--port"


def test_a_machine_that_could_not_be_deleted_comes_first_everywhere_until_it_is_gone(office, monkeypatch):
    def first_lines():
        shown = [run(*command).stdout for command in (["status"], ["status", launched.id], ["why", launched.id])]
        pages = [page_at(office.database, path, {}) for path in ("/costs", "/runs", f"/runs/{launched.id}", "/sweeps")]
        return [*(text.splitlines()[0] for text in shown), *(str(page.blocks[0]) for page in pages)]

    launched = orchestrator.launch(office.job)
    with monkeypatch.context() as patch:
        patch.setattr(Cloud, "machines", lambda cloud: [Machine(name, "running") for name in office.launched])
        office.pass_time(minutes=60)
    assert orchestrator.status(launched.id).state == "succeeded"
    assert all(f"The machine {launched.id}-1" in line for line in first_lines())
    assert "may still cost" in orchestrator.render(orchestrator.report(), "markdown").partition("|")[0]
    assert orchestrator.why(launched.id).command == "orchestrate gc --yes"
    office.finish()
    assert not any("The machine" in line for line in first_lines())
