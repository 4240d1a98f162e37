"""The status file that a coordinator writes for `lgmf-server status`, which needs no port."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from lgmf_core.support.serialisation import StoredFile

REFRESH_SECONDS = 0.5


class CoordinatorStatus(StoredFile):
    description = "a coordinator's status"
    remedy = "Delete it; `lgmf-server run` writes a new one."

    version: Literal[1, 2] = 2  # type: ignore[assignment]
    study: str
    activity: str
    completed_fraction: Annotated[float, Field(alias="done")]
    connected_sites: Annotated[list[str], Field(alias="connected")]
    delivered_sites: Annotated[list[str], Field(alias="has_model")]
    time_left: str = ""
    spending: str = ""
    pending_sites: Annotated[tuple[str, ...], Field(alias="awaited")] = ()


@contextmanager
def publish_status(path: Path, get_status: Callable[[], CoordinatorStatus]) -> Iterator[None]:
    """Refresh `path` from a background thread, so it is current even while the study blocks."""
    stop_event = threading.Event()

    def run_refresh_loop() -> None:
        last_status = None
        while True:
            if (status := get_status()) != last_status:
                with suppress(OSError):  # A full disk must not end this thread.
                    status.write(path)
                    last_status = status
            if stop_event.wait(REFRESH_SECONDS):
                return

    thread = threading.Thread(target=run_refresh_loop, name="status", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
        get_status().write(path)
