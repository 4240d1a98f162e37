"""The coordinator and the simulator."""

import lgmf_core  # noqa: F401  (switches Flower's telemetry off)
