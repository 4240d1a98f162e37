"""Progress updates of a study, and the estimate of its remaining time."""

import time
from collections.abc import Callable
from typing import NamedTuple


class Progress(NamedTuple):
    """One progress update.

    Attributes:
        activity: What the study is doing, for display.
        completed_fraction: The approximate fraction of the whole study that is complete.
        remaining_seconds: The estimated remaining time, or None until there is an estimate.
    """

    activity: str
    completed_fraction: float
    remaining_seconds: float | None = None


class RemainingTimeEstimator:
    """Extrapolates from a sliding window, since a restart replays journalled steps instantly."""

    MIN_WINDOW_SECONDS, MAX_WINDOW_SECONDS = 2.0, 120.0

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._samples: list[tuple[float, float]] = []  # (time, completed fraction)

    def estimate_remaining_seconds(self, completed_fraction: float) -> float | None:
        """Record a sample and extrapolate. Return None if the window is too short or static."""
        now = self._clock()
        self._samples.append((now, completed_fraction))
        while len(self._samples) > 2 and now - self._samples[1][0] > self.MAX_WINDOW_SECONDS:
            del self._samples[0]
        start_time, start_fraction = self._samples[0]
        if now - start_time < self.MIN_WINDOW_SECONDS or completed_fraction <= start_fraction:
            return None
        return round(
            (1 - completed_fraction) * (now - start_time) / (completed_fraction - start_fraction)
        )
