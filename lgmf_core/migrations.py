"""Migrate model files of earlier formats. Parts that a format lacks become zero or disabled."""

import json
import math

import numpy as np

from lgmf_core.support.serialisation import ARRAY_KEY, Array


def migrate_format_1(fields: str, arrays: dict[str, Array]) -> str:
    """Convert a format-1 model to format 2. All keys are stored names, not attribute names.

    Args:
        fields: The file's JSON metadata.
        arrays: The file's tensors, which are updated in place.

    Returns:
        The JSON metadata in format 2.

    Raises:
        ValueError: If the file is corrupt.
    """
    model = json.loads(fields)
    study, statistics = model["study"], model["reference"]
    study["analyses"] = ["classification"]
    study["model"]["components"] = 0
    study["harmonisation"]["motion"] = False
    model["own_penalty"] = 1 / 0.3
    prevalence = statistics["prevalence"]
    for block, parameters in statistics["standards"].items():
        slopes_key, means_key = (
            parameters[name][ARRAY_KEY] for name in ("slopes", "covariate_mean")
        )
        arrays[slopes_key] = np.pad(arrays[slopes_key], [(0, 2), (0, 0)])
        arrays[means_key] = np.append(arrays[means_key], [0, prevalence])
        # Format 1 has no checksum. A file with a zeroed tail has lost its last block's scales.
        if not arrays[parameters["scale"][ARRAY_KEY]].any() and (
            block != "anatomy" or not arrays[parameters["mean"][ARRAY_KEY]].any()
        ):
            raise ValueError(f"the scales of block {block!r} are all zero")
    # The noise in a private model's means is unknown, so they cannot verify the region order.
    if study["privacy"]["epsilon"] != "off":
        statistics["shrinkage"] = dict.fromkeys(model["layout"]["atlases"], 0)
    for submodel in filter(None, (model["direct"], model["graph"])):
        # Calibrated normal logits with class separation s have variance s + p(1 − p)s².
        calibration, label_variance = submodel["calibration"], prevalence * (1 - prevalence)
        root = math.sqrt(1 + 4 * label_variance * calibration["spread"] ** 2)
        calibration["separation"] = (root - 1) / (2 * label_variance)
    return json.dumps(model)


def migrate_format_2(fields: str) -> str:
    """Convert a format-2 model's JSON metadata to format 3. Its tensors do not change."""
    model = json.loads(fields)
    settings = model["study"]["model"]
    for key in ("name", "encoder"):
        if settings[key] == "tagcn":
            settings[key] = "tagcn_format_2"
    return json.dumps(model)
