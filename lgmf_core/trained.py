"""The global model that a study trains, and its safetensors file format.

Each field is stored under its alias, and each tensor under the path of aliases that leads to it.
"""

import hashlib
from pathlib import Path
from typing import Annotated

import numpy as np
import safetensors.numpy
from pydantic import Field
from safetensors import SafetensorError, safe_open

from lgmf_core.features.global_statistics import GlobalStatistics
from lgmf_core.features.layout import Layout
from lgmf_core.features.splits import Fold
from lgmf_core.migrations import migrate_format_1, migrate_format_2
from lgmf_core.models.screened_features import ComponentFeatures
from lgmf_core.stats.calibration import Calibration
from lgmf_core.study import Study
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.serialisation import Array, Record, added_field
from lgmf_core.support.storage import write_atomically

FORMAT_VERSION = 3
DIGEST_KEY = "$sha256"


class LinearModel(Record):
    """A calibrated linear model: logit = calibration(features · weights).

    Attributes:
        weights: Shape [feature]. During fitting, [fold, feature], with one row for each held-out
            validation fold.
        calibration: Maps a score to a logit.
        component_features: The inputs of a component model. If None, the inputs are all harmonised
            features, in the order of the layout's blocks.
    """

    weights: Array
    calibration: Calibration
    component_features: Annotated[ComponentFeatures | None, Field(alias="terms")] = None


class GraphModel(Record):
    """The GNN and the component model: logit = calibration(GNN logit + component model logit).

    Attributes:
        weights: The GNN's flattened parameters, of shape [parameter].
        prototypes: Shape [prototype, modality, embedding_dim].
    """

    weights: Array
    prototypes: Annotated[Array, Field(alias="library")]
    calibration: Calibration
    component_model: Annotated[LinearModel | None, Field(alias="readout")] = None
    # The significant entries of the edge readouts' first gradient: each one's index and z.
    edge_z_scores: tuple[tuple[int, float], ...] = added_field(())


class HeldOutResult(Record):
    """The study's AUROC on held-out subjects, overall and within sites with a 95% interval."""

    subject_count: Annotated[int, Field(alias="subjects")]
    auroc: float | None
    within_site_auroc: Annotated[float | None, Field(alias="within_sites")]
    within_site_interval: Annotated[
        tuple[float, float] | None, Field(alias="within_sites_interval")
    ]


class TrainedModel(Record):
    """The global model. Together with a site's past cases, it is enough to score a patient.

    logit = (1 − ensemble_weight) · linear model logit + ensemble_weight · graph model logit.

    Attributes:
        study: The study as it ran, including the class labels and each model's ε.
        residual_penalty: The ridge penalty of a site's local residual model.
        motion_slope: The logit's slope on log head motion, if the federation could estimate it.
        seeded_noise: Whether a simulation seeded the noise, which voids the guarantee at any ε.
    """

    study: Study
    layout: Layout
    fold: Fold
    global_statistics: Annotated[GlobalStatistics, Field(alias="reference")]
    linear_model: Annotated[LinearModel | None, Field(alias="direct")]
    graph_model: Annotated[GraphModel | None, Field(alias="graph")]
    ensemble_weight: Annotated[float, Field(alias="graph_share")]
    synthetic: bool
    residual_penalty: Annotated[float, Field(alias="own_penalty")]
    motion_slope: float | None = None
    held_out_result: Annotated[HeldOutResult | None, Field(alias="result")] = None
    seeded_noise: bool = False

    @property
    def threshold(self) -> float:
        """The study's prevalence, at which calibrated probabilities maximise balanced accuracy."""
        return self.global_statistics.prevalence

    @property
    def separation(self) -> float:
        """The difference between patients' and controls' mean logits, estimated by validation."""
        ensemble = (
            (self.linear_model, 1 - self.ensemble_weight),
            (self.graph_model, self.ensemble_weight),
        )
        return sum(weight * model.calibration.separation for model, weight in ensemble if model)

    @property
    def scaled_linear_models(self) -> list[tuple[LinearModel, float]]:
        """The linear model and the component model, each with d(final logit) / d(its score)."""
        models = [(self.linear_model, 1 - self.ensemble_weight)]
        if self.graph_model:
            graph_gain = self.ensemble_weight * self.graph_model.calibration.slope
            models.append((self.graph_model.component_model, graph_gain))
        return [(model, gain * model.calibration.slope) for model, gain in models if model]

    def save(self, path: Path) -> None:
        """Write the model with owner-only permissions, since it can reveal who trained it."""
        fields, arrays = self.split_arrays()
        # One metadata entry, because safetensors writes several in a varying order.
        metadata = {f"lgmf-model/{FORMAT_VERSION}": fields}
        arrays[DIGEST_KEY] = _compute_checksum(fields, arrays)
        write_atomically(path, safetensors.numpy.save(arrays, metadata), private=True)

    @classmethod
    def load(cls, path: Path) -> TrainedModel:
        """Read a model file of the current or an earlier format.

        Raises:
            LgmfError: If the file is missing, corrupt or of a later format.
        """
        remedy = "Give the model.safetensors that a study wrote, or copy it again."
        if not path.is_file():
            raise LgmfError(f"{path}: no such file. {remedy}")
        try:
            with safe_open(path, "numpy") as file:
                [(format_name, fields)] = (file.metadata() or {}).items()
                arrays = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            version = int(format_name.removeprefix("lgmf-model/"))
            if version > FORMAT_VERSION:
                raise LgmfError(
                    f"{path}: model format {version} is too new; this version reads formats up to "
                    f"{FORMAT_VERSION}. Upgrade LGMF."
                )
            if version == 1:
                fields = migrate_format_1(fields, arrays)
            elif not np.array_equal(arrays.pop(DIGEST_KEY), _compute_checksum(fields, arrays)):
                raise ValueError("checksum mismatch")
            return cls.from_parts(migrate_format_2(fields) if version < 3 else fields, arrays)
        except SafetensorError, ValueError, KeyError, TypeError:
            raise LgmfError(f"{path}: not an LGMF model, or damaged. {remedy}") from None


def compute_model_digest(model: TrainedModel) -> str:
    """Digest only the tensors, so that settings added by a later release do not change it."""
    digest = hashlib.sha256()
    for name, array in sorted(model.split_arrays()[1].items()):
        digest.update(name.encode() + array.tobytes())
    return digest.hexdigest()


def _compute_checksum(fields: str, arrays: dict[str, Array]) -> Array:
    content = safetensors.numpy.save(arrays, {"fields": fields})
    return np.frombuffer(hashlib.sha256(content).digest(), np.uint8)
