"""A site: the only code that opens a hospital's files."""

import lgmf_core  # noqa: F401  (switches Flower's telemetry off)
