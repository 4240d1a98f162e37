"""The coordinator's log: enrolments, rejected requests and progress."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from logging.handlers import RotatingFileHandler
from pathlib import Path

from lgmf_server.console import create_console, format_remaining_time, show_progress_bar
from lgmf_server.progress import Progress

# Unauthenticated requests are logged, so the log is capped to keep them from filling the disk.
MAX_LOG_BYTES = 10_000_000


@contextmanager
def configure_logging(path: Path) -> Iterator[Callable[[Progress], None]]:
    """Log to `path` and to standard error, and yield a callback that reports progress.

    If standard error is a terminal, it shows a progress bar in place of progress lines.
    """
    server_logger = logging.getLogger("lgmf_server")
    server_logger.setLevel(logging.INFO)
    # Outside the logger hierarchy, so that the progress bar's handler does not print its records.
    progress_logger = logging.Logger("progress")
    handlers: list[logging.Handler] = [
        RotatingFileHandler(path, maxBytes=MAX_LOG_BYTES, backupCount=5, encoding="utf-8")
    ]
    if not create_console(stderr=True).is_terminal:
        handlers.append(logging.StreamHandler())
    for handler in handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        server_logger.addHandler(handler)
        progress_logger.addHandler(handler)
    try:
        with show_progress_bar() as update_bar:

            def report_progress(progress: Progress) -> None:
                remaining_time = format_remaining_time(progress.remaining_seconds)
                progress_logger.info(
                    "%3.0f%% %s%s",
                    100 * progress.completed_fraction,
                    progress.activity,
                    remaining_time and f" ({remaining_time})",
                )
                update_bar(progress)

            yield report_progress
    finally:
        for handler in handlers:
            server_logger.removeHandler(handler)
            handler.close()
