"""Free the messages that the HTTP libraries leave in reference cycles.

With PyTorch loaded, automatic collection is so rare that hundreds of megabytes would accumulate.
"""

import atexit
import gc
import time

MAX_TIME_FRACTION = 0.02


class PeriodicCollector:
    def __init__(self) -> None:
        gc.freeze()  # Excluding the existing objects keeps each collection fast.
        atexit.register(gc.unfreeze)  # Triton would report its frozen objects as leaks.
        self._next_collection_time = 0.0

    def collect_garbage(self) -> None:
        """Run `gc.collect`, rate-limited to `MAX_TIME_FRACTION` of the elapsed time."""
        if time.monotonic() >= self._next_collection_time:
            start_time = time.thread_time()
            gc.collect()
            duration_seconds = time.thread_time() - start_time
            self._next_collection_time = time.monotonic() + duration_seconds / MAX_TIME_FRACTION
