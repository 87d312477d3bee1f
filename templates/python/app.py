"""The executor: ondue calls `handle` for each attempt."""

import logging
from dataclasses import dataclass

from ondue import Task, state


@dataclass
class Greeting:
    name: str = "world"


def handle(task: Task[Greeting | None]) -> dict[str, str]:
    name = (task.param or Greeting()).name
    logging.info("greeting %s", name)
    state.increment("greetings")
    return {"greeting": f"Hello, {name}!"}
