"""The executor's tests, which need no Wasm and no Redis."""

from app import handle
from ondue.testing import Daemon


def test_it_greets_and_counts():
    daemon = Daemon()
    assert daemon.run(handle, {"name": "Ada"}) == {"greeting": "Hello, Ada!"}
    assert daemon.state == {"greetings": "1"}
