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
from urllib.parse import parse_qsl

from orchestrator.base.errors import BadInput, Mistake, OrchestrateError
from orchestrator.base.home import home
from orchestrator.base.masking import Masker
from orchestrator.control.client import ControllerClient
from orchestrator.reports.documents import render
from orchestrator.reports.html import as_html, content_security_policy
from orchestrator.reports.page import Page, Text
from orchestrator.web.routes import NAVIGATION, NotFound, page_at, report_at

DEFAULT_PORT = 8765

# Any port is taken, for a tunnel's sake. A name that an attacker's DNS points at loopback is not.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_FILES = {"/report.csv": ("csv", "text/csv"), "/report.json": ("json", "application/json")}


class Dashboard:
    """It serves on a thread of its own, until it is closed."""

    def __init__(self, port: int) -> None:
        self._server = _Server(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self._server.server_address[1]}/?token={self._server.token}"
        self._thread = threading.Thread(target=self._server.serve_forever, daemon=True)
        self._thread.start()

    def opening_page(self) -> Path:
        """A file that leads a browser to `url`. On a browser's command line, every user could read the token."""
        path = home() / "dashboard.html"
        with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(f'<meta http-equiv="refresh" content="0;url={html.escape(self.url)}">')
        return path

    def wait(self) -> None:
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
        """The standard one looks up the host's name, which takes half a minute on some Macs."""
        self.database = ControllerClient().database
        self.token = secrets.token_urlsafe(24)
        socketserver.TCPServer.server_bind(self)

    def handle_error(self, *_: Any) -> None:
        """A browser that has gone away is no news."""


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
        database, query = self.server.database, dict(parse_qsl(query_text))
        given = (query.pop("token", ""), self._token_in_the_cookie())
        self._is_admitted = any(secrets.compare_digest(text.encode(), self.server.token.encode()) for text in given)
        if not self._is_admitted:
            self._send(HTTPStatus.FORBIDDEN, "text/plain", "Open the address that `orchestrate dashboard` printed.\n")
            return
        try:
            if path in _FILES:
                self._send(HTTPStatus.OK, _FILES[path][1], render(report_at(database, query), _FILES[path][0]))
            else:
                self._send(HTTPStatus.OK, "text/html", as_html(page_at(database, path, query), NAVIGATION))
        except OrchestrateError as error:
            wrong = HTTPStatus.BAD_REQUEST if isinstance(error, BadInput) else HTTPStatus.SERVICE_UNAVAILABLE
            self._refuse(HTTPStatus.NOT_FOUND if isinstance(error, NotFound) else wrong, Masker(os.environ)(str(error)))
        except ConnectionError:
            pass
        except Exception:
            logging.getLogger(__name__).exception("the dashboard could not make a page")
            self._refuse(HTTPStatus.INTERNAL_SERVER_ERROR, "The terminal that runs the dashboard has the error.")

    @property
    def _cookie_name(self) -> str:
        """A host's cookies are shared by all its ports."""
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

    def _send(self, status: HTTPStatus, kind: str, text: str) -> None:
        body = text.encode(errors="replace")
        self.send_response(status)
        for name, value in {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Allow": "GET, HEAD",
            "Cache-Control": "no-store",
            "Content-Security-Policy": f"{content_security_policy(is_live=True)}; frame-ancestors 'none'",
            "Cross-Origin-Resource-Policy": "same-origin",
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
        }.items():
            self.send_header(name, value)
        if self._is_admitted:
            self.send_header(
                "Set-Cookie", f"{self._cookie_name}={self.server.token}; Path=/; HttpOnly; SameSite=Strict"
            )
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Every open page asks again each few seconds."""
