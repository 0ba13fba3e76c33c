import pytest

from tests.support.agent_rig import Rig


@pytest.fixture
def rig(tmp_path):
    rig = Rig(tmp_path)
    yield rig
    for agent in rig.agents:
        agent.kill()
        agent.wait()
