"""A hospital's Platt scaling of a model's logits, and the file that stores it."""

from pathlib import Path
from typing import Annotated
from urllib.parse import quote

from pydantic import Field

from lgmf_core.support.errors import LgmfError
from lgmf_core.support.serialisation import StoredFile
from lgmf_core.trained import TrainedModel, compute_model_digest


class Recalibration(StoredFile):
    """recalibrated logit = slope · logit + intercept, both at the study's prevalence."""

    description = "a recalibration"
    remedy = "Run `lgmf-client evaluate` again, or delete the file."

    model_digest: Annotated[str, Field(alias="model")]
    case_count: Annotated[int, Field(alias="cases")]
    slope: float = Field(gt=0, allow_inf_nan=False)
    intercept: float = Field(allow_inf_nan=False)

    def check_model(self, model: TrainedModel, source: object) -> None:
        """Raise an `LgmfError` that names `source`, unless this was fitted for `model`."""
        if self.model_digest != compute_model_digest(model):
            raise LgmfError(f"{source} was made for another model. {self.remedy}")


def get_recalibration_path(model_path: Path, site: str) -> Path:
    """Return the default path of a site's recalibration, in the model's directory."""
    return model_path.with_name(f"{model_path.stem}.{quote(site, safe='')}.recalibration.json")
