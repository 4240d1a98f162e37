"""What sites and the coordinator share: models, losses, harmonisation, privacy and messages."""

import os

# Flower reads these when it is first imported, and every LGMF package imports this one first.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
