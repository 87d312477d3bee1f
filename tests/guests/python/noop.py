"""The benchmark's load: the SDK parses the `param`, and nothing is returned."""

from ondue import Task


def handle(task: Task[object]) -> None:
    pass
