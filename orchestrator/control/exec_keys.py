"""The key that signs the commands of `exec`. Whoever may give a controller orders has it, and no run's store does.

A controller gives the public half to each machine with its launch, and the machine obeys no other.
"""

import hashlib

from orchestrator.base.home import random_text


def own_exec_key() -> bytes:
    """Give the key of this state folder's controller. It never leaves this computer."""
    return _derive(random_text("exec.key", 32))


def team_exec_key(controllers_public_key: str, team_key: str | None) -> bytes:
    """Give a remote controller's key, from what it takes to send that controller a request.

    Its public key is only in its head, which a machine's token can't read. If machines can, `team_key` is required.
    """
    return _derive(f"{controllers_public_key} {team_key or ''}")


def _derive(secret: str) -> bytes:
    return hashlib.blake2b(secret.encode(), digest_size=32, person=b"orchestrate exec").digest()
