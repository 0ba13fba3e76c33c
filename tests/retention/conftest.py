import pytest

from orchestrator.catalog.registry import provider_names
from orchestrator.control.local_client import LocalClient
from tests.support.office import Cloud


@pytest.fixture
def office(office, monkeypatch):
    """A command that waits lets its time pass, and `gc` finds every provider."""
    office.clouds |= {name: Cloud(office, ()) for name in provider_names() if name not in office.clouds}
    monkeypatch.setattr(LocalClient, "pause", lambda client, seconds=0: office.pass_time(minutes=1))
    return office
