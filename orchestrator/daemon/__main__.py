"""The controller that a command starts."""

import logging

from orchestrator.daemon.server import serve

logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(message)s")
serve("while_needed")
