"""Progress on standard error. The library prints nothing outside `enable_progress`."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rich.console import Console
from rich.progress import track

_console: ContextVar[Console | None] = ContextVar("console", default=None)
_LOG_INTERVAL_SECONDS = 30


@contextmanager
def enable_progress() -> Iterator[None]:
    """Show progress bars and messages while the block runs."""
    token = _console.set(Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True))
    try:
        yield
    finally:
        _console.reset(token)


def log_message(message: str) -> None:
    if console := _console.get():
        console.print(message, style="dim")


def track_progress[T](items: Iterable[T], label: str, total: int) -> Iterator[T]:
    console = _console.get()
    if console is None or total < 2:
        yield from items
    elif console.is_terminal:
        yield from track(items, f"{label:<34}", total, console=console, refresh_per_second=2)
    else:  # a log file gets a periodic line instead of a bar
        start_time = last_log_time = time.monotonic()
        for done_count, item in enumerate(items, 1):
            if done_count == total or time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                log_message(f"{label}: {done_count}/{total} in {last_log_time - start_time:.0f} s")
            yield item
