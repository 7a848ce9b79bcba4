import pytest
from scripted import scripted_server


@pytest.fixture(scope="session")
def shared():
    with scripted_server() as server:
        yield server


@pytest.fixture
def api(shared):
    shared.say("")
    return shared
