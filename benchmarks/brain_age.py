"""Train the brain-age encoder on synthetic T1 images, federated and pooled.

The images are made from nilearn's templates, with grey matter that fades with age.

    python benchmarks/brain_age.py
"""

import contextlib
import io
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from client.extraction.brain_age_cohort import write_cohort
from lgmf_core.cohort.reading import find_sites
from lgmf_core.features.splits import split_subjects
from lgmf_core.features.subjects import COVARIATE_SCALES, Subjects, extract_features
from lgmf_core.models.brain_age import GlobalLocalTransformer
from lgmf_core.study import Study
from lgmf_core.trained import TrainedModel
from lgmf_server.simulation.simulator import SiteLoaders, simulate

SITE_COUNT, SUBJECT_COUNT = 3, 300


def describe_test_errors(model: TrainedModel, loaders: SiteLoaders) -> str:
    site_subjects = [
        extract_features(load(), model.study, model.layout, name) for name, load in loaders.items()
    ]
    subjects = Subjects.from_parts(site_subjects)
    split = split_subjects(subjects, model.study, model.fold)
    encoder = GlobalLocalTransformer()
    encoder.set_weights(model.global_statistics.brain_age_weights)
    ages = subjects.scale_covariates(["age"])[:, 0]
    estimates = {
        "the encoder": encoder(
            subjects.select_rows(split.test_mask).t1_slices.float()
        ).age.detach(),
        "the mean age": ages[split.training_mask].mean(),
    }
    years_per_unit, test_ages = COVARIATE_SCALES["age"][1], ages[split.test_mask]
    errors = (
        f"{years_per_unit * (estimate - test_ages).abs().mean():.2f} years by {name}"
        for name, estimate in estimates.items()
    )
    return f"mean absolute error on {split.test_mask.sum()} test subjects: {', '.join(errors)}"


def main() -> None:
    os.environ["LGMF_CACHE"] = "off"
    study = Study().changed({"model.name": "linear", "brain_age.enabled": True})
    with tempfile.TemporaryDirectory() as directory:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            loaders = find_sites(
                write_cohort(Path(directory), site_count=SITE_COUNT, subject_count=SUBJECT_COUNT)
            )
        for name, pooled in {"federated": False, "pooled": True}.items():
            start_time = time.perf_counter()
            model = simulate(study, loaders, pooled=pooled).model
            seconds = time.perf_counter() - start_time
            print(f"{name}, {seconds:.0f} s; {describe_test_errors(model, loaders)}")


if __name__ == "__main__":
    main()
