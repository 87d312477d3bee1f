"""The Redis streams in the manifest's `allow_publish`."""

from collections.abc import Mapping

from ._host import current
from ._values import text


def publish(name: str, fields: Mapping[str, str]) -> None:
    """Adds a message to `{<queue>}:stream:<name>` when the attempt is done."""
    checked = {text(field, "a field's name"): text(value, f"the field {field}") for field, value in fields.items()}
    current().publish(text(name, "a stream's name"), checked)
