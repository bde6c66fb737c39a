"""Progress goes to standard error, which leaves standard output to the results."""

import importlib
import logging
import threading
import time
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.padding import Padding
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

log = logging.getLogger(__name__)


def create_progress_bars() -> Progress:
    """Return a progress display on standard error, which is disabled outside a terminal or a notebook."""
    console = Console(stderr=True)
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TextColumn("left"),
        TimeRemainingColumn(),
        console=console,
        refresh_per_second=4,
        speed_estimate_period=120,
        redirect_stdout=False,
        disable=not (console.is_terminal or console.is_jupyter),
    )
    if console.is_jupyter:
        bars.live = _NotebookLive(console=console, get_renderable=bars.get_renderable)
    return bars


class _NotebookLive(Live):
    """Updates one output of a notebook's cell in place. Rich's own display needs ipywidgets, and warns without it."""

    _handle: Any = None

    def start(self, refresh: bool = False) -> None:
        self._handle = importlib.import_module("IPython.display").display(self._render(), display_id=True)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._refresh_until_stopped, daemon=True)
        self._thread.start()

    def _render(self) -> Padding:
        return Padding(self.get_renderable())  # unlike a `Group`, it has a representation for notebooks

    def _refresh_until_stopped(self) -> None:
        while not self._stopped.wait(0.5):
            self.refresh()

    def refresh(self) -> None:
        if self._handle:
            self._handle.update(self._render())

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self.refresh()


class RemainingTimeLog:
    """Logs the remaining time once, `delay_seconds` after the first progress. It stands in for a bar in a log file."""

    def __init__(self, delay_seconds: float = 30.0) -> None:
        self._delay_seconds, self._is_logged = delay_seconds, False
        self._first_time = self._first_fraction = 0.0

    def update(self, fraction: float) -> None:
        """Starting workers takes a while, so the rate is measured from the first progress on."""
        if not self._first_fraction:
            self._first_time, self._first_fraction = time.monotonic(), fraction
        seconds, gained_fraction = time.monotonic() - self._first_time, fraction - self._first_fraction
        if not self._is_logged and seconds > self._delay_seconds and gained_fraction > 0:
            self._is_logged, remaining_seconds = True, seconds * (1 - fraction) / gained_fraction
            log.info("at this rate, training will take about %d more minutes", remaining_seconds // 60 + 1)
