"""Time the Python interface on one synthetic cohort, which is held in memory."""

import argparse
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from lgmf_client.prediction import Predictor
from lgmf_client.prediction.assessment import assess
from lgmf_core.cohort.in_memory import build_site
from lgmf_core.cohort.synthetic import create_synthetic_sites
from lgmf_core.study import Study
from lgmf_server.simulation.interface import run_study


@contextmanager
def report_duration(name):
    start_time = time.perf_counter()
    yield
    print(f"  {name:42}{time.perf_counter() - start_time:8.2f} s", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", dest="site_count", type=int, default=5)
    parser.add_argument("--subjects", dest="subject_count", type=int, default=300)
    parser.add_argument("--regions", dest="region_count", type=int, default=116)
    parser.add_argument("--epsilon", default="off")
    parser.add_argument("--study-only", action="store_true")
    options = vars(parser.parse_args())
    study = Study().changed({"privacy.epsilon": options.pop("epsilon")})
    study_only = options.pop("study_only")
    loaders = create_synthetic_sites(seed=7, **options)
    with (
        report_duration("run_study, writing the results"),
        tempfile.TemporaryDirectory() as directory,
    ):
        model = run_study(study, loaders, Path(directory) / "out").outcome.model
    if study_only:
        return
    synthetic_sites = [load() for load in loaders.values()]
    with report_duration("build_site, for every site"):
        *_, new_patients, cases = [
            build_site(
                f"hospital-{index}",
                site.participants.reset_index()[["participant_id", "diagnosis", "age", "sex"]],
                timeseries=site.series,
                anatomy=site.anatomy.reset_index(),
                repetition_time=site.repetition_time,
                sex={"0": "female", "1": "male"},
            )
            for index, site in enumerate(sorted(synthetic_sites, key=len))
        ]
    with report_duration(f"assess, on {len(cases)} cases"):
        assess(model, cases)
    with report_duration(f"Predictor, with {len(new_patients)} patients"):
        Predictor(model, cases).predict(new_patients)


if __name__ == "__main__":
    main()
