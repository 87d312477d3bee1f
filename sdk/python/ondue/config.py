"""The manifest's `[config]` and `[secrets]`."""

from ._errors import Refused
from ._host import current
from ._values import text


def get(name: str) -> str | None:
    """A value that is not a string in the manifest comes as JSON."""
    return current().config(text(name, "a name"))


def require(name: str) -> str:
    """Like `get`, but raises `Refused`. Uncaught, that retries the task, which so waits for the mend."""
    value = get(name)
    if value is None:
        raise Refused(f"{name} is not set: add it under [config] in the manifest")
    return value


def secret(name: str) -> str | None:
    """A file in a directory of secrets is named `<secret>/<file>`."""
    return current().secret(text(name, "a name"))


def has_secret(name: str) -> bool:
    """Whether the manifest has this secret, be it one value or a directory."""
    return current().has_secret(text(name, "a name"))
