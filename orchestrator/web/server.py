"""The dashboard's server. It only reads, and only whoever has its token can read from it."""

import html
import logging
import os
import re
import secrets
import socketserver
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qs

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.home import home
from orchestrator.base.masking import Masker
from orchestrator.control.clients import Clients
from orchestrator.reports.documents import render, with_undeleted
from orchestrator.reports.html import as_html, content_security_policy
from orchestrator.reports.page import Page, Text
from orchestrator.state.references import Unknown
from orchestrator.web.lists import Refusal
from orchestrator.web.routes import NAVIGATION, Query, page_at, report_at

DEFAULT_PORT = 8765

# Any port is taken, for a tunnel's sake. A name that an attacker's DNS points at loopback is not.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_DOWNLOADS = {"/report.csv": ("csv", "text/csv"), "/report.json": ("json", "application/json")}


class Dashboard:
    """A running dashboard at `url`. It serves on a thread of its own, until it is closed."""

    def __init__(self, port: int) -> None:
        self._server = _Server(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}/?token={self._server.token}"
        self._thread = threading.Thread(target=self._server.serve_forever, daemon=True)
        self._thread.start()

    def opening_page(self) -> Path:
        """Write a private file that leads a browser to `url`, and return its path.

        On a browser's command line, every user of the computer could read the token.
        """
        path = home() / "dashboard.html"
        with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(f'<meta http-equiv="refresh" content="0;url={html.escape(self.url)}">')
        return path

    def wait(self) -> None:
        """Block until the dashboard is closed."""
        self._thread.join()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def dashboard(port: int = DEFAULT_PORT) -> Dashboard:
    """Start serving costs, runs, logs, sweeps and schedules on loopback. Port 0 takes any that is free."""
    try:
        return Dashboard(port)
    except (OSError, OverflowError) as error:
        problem = f"{port} can't be listened on: {getattr(error, 'strerror', error)}"
        raise BadInput(Mistake(problem, "choose another, or 0 for any", "--port")) from None


class _Server(ThreadingHTTPServer):
    def server_bind(self) -> None:
        """Bind without looking up the host's name, which takes half a minute on some Macs."""
        self.clients = Clients()
        self.clients.view(refreshed=False)
        self.token = secrets.token_urlsafe(24)
        socketserver.TCPServer.server_bind(self)

    def handle_error(self, *_: Any) -> None:
        """Stay silent: a browser that has gone away is no news."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 30
    _is_admitted = False

    def do_GET(self) -> None:
        hosts = self.headers.get_all("Host", [])
        if len(hosts) != 1 or not _OWN_HOST.fullmatch(hosts[0].strip()):
            self._send(HTTPStatus.FORBIDDEN, "text/plain", "Open the dashboard as 127.0.0.1 or localhost.\n")
            return
        path, _, query_text = self.path.partition("?")
        query = {name: "\n".join(values) for name, values in parse_qs(query_text).items()}
        tokens = (query.pop("token", ""), self._token_in_the_cookie())
        self._is_admitted = any(secrets.compare_digest(token.encode(), self.server.token.encode()) for token in tokens)
        if not self._is_admitted:
            self._send(HTTPStatus.FORBIDDEN, "text/plain", "Open the address that `orchestrate dashboard` printed.\n")
            return
        try:
            self._answer(path, query)
        except Refusal as refusal:
            self._send(HTTPStatus.BAD_REQUEST, "text/html", as_html(refusal.page, NAVIGATION))
        except OrchestrateError as error:
            mask = Masker(os.environ)
            self._refuse(_status_for(error), mask(str(error)))
        except ConnectionError:
            pass
        except Exception:
            logging.getLogger(__name__).exception("the dashboard could not make a page")
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, "The terminal that runs the dashboard has the error.")

    def _answer(self, path: str, query: Query) -> None:
        clients = self.server.clients
        oversight = clients.oversight()
        database = clients.view(refreshed=False)
        if path in _DOWNLOADS:
            format, content_type = _DOWNLOADS[path]
            report = with_undeleted(report_at(database, query), database)
            self._send(HTTPStatus.OK, content_type, render(report, format))
        else:
            self._send(HTTPStatus.OK, "text/html", as_html(page_at(database, path, query, oversight), NAVIGATION))

    @property
    def _cookie_name(self) -> str:
        """Name the cookie after the port, since a host's cookies are shared by all its ports."""
        return f"orchestrate-{self.server.server_address[1]}"

    def _token_in_the_cookie(self) -> str:
        pairs = (pair.strip().partition("=") for pair in self.headers.get("Cookie", "").split(";"))
        return next((value for name, _, value in pairs if name == self._cookie_name), "")

    def _read_only(self) -> None:
        self._send(HTTPStatus.METHOD_NOT_ALLOWED, "text/plain", "The dashboard changes nothing.\n")

    do_HEAD = do_GET
    do_POST = do_PUT = do_PATCH = do_DELETE = _read_only

    def _refuse(self, status: HTTPStatus, why: str) -> None:
        self._send(status, "text/html", as_html(Page(status.phrase, blocks=[Text(why)]), NAVIGATION))

    def _send(self, status: HTTPStatus, content_type: str, text: str) -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        headers = {
            "Content-Type": f"{content_type}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Allow": "GET, HEAD",
            "Cache-Control": "no-store",
            "Content-Security-Policy": f"{content_security_policy(is_live=True)}; frame-ancestors 'none'",
            "Cross-Origin-Resource-Policy": "same-origin",
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
        }
        if self._is_admitted:
            headers["Set-Cookie"] = f"{self._cookie_name}={self.server.token}; Path=/; HttpOnly; SameSite=Strict"
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Log no requests, since every open page asks again every few seconds."""


def _status_for(error: OrchestrateError) -> HTTPStatus:
    if isinstance(error, Unknown):
        return HTTPStatus.NOT_FOUND
    if isinstance(error, BadInput):
        return HTTPStatus.BAD_REQUEST
    return HTTPStatus.SERVICE_UNAVAILABLE
