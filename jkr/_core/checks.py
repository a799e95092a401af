"""Checks of traced values. They cannot raise, but a program of jkr's own can report them."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

_outcomes: contextvars.ContextVar[list[Callable[[], Any]] | None] = contextvars.ContextVar(
    "outcomes", default=None
)


@contextlib.contextmanager
def own_program() -> Iterator[list[Callable[[], Any]]]:
    """For tracing under jkr's own `jit`. Gives the list of all that is expected inside."""
    outcomes: list[Callable[[], Any]] = []
    token = _outcomes.set(outcomes)
    try:
        yield outcomes
    finally:
        _outcomes.reset(token)


def in_own_program() -> bool:
    return _outcomes.get() is not None


def expect(outcome: Callable[[], Any]) -> None:
    """Notes booleans that must all hold. Under a user's `jit` they are never computed."""
    if (outcomes := _outcomes.get()) is not None:
        outcomes.append(outcome)
