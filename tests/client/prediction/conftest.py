import pytest
import torch

import toy
from client.prediction.hospital import remove_diagnoses


@pytest.fixture(autouse=True)
def use_single_thread():
    """Use one thread as the command does, and restore the thread count that it would change."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(thread_count)


@pytest.fixture(scope="package")
def cohort():
    return toy.make_cohort(site_count=4, subject_count=240, region_count=24)


@pytest.fixture(scope="package")
def study_sites(cohort):
    """The sites of the study. The first three subjects at each have no diagnosis."""
    sites_by_size = sorted(cohort.values(), key=len)
    return {site.name: remove_diagnoses(site, slice(3)) for site in sites_by_size[:-1]}


@pytest.fixture(scope="package")
def external_site(cohort):
    return max(cohort.values(), key=len)


@pytest.fixture(scope="package")
def model(study_sites):
    """Both the linear and the graph model contribute, whatever weight validation selects."""
    return toy.run_simulation(study_sites).model.model_copy(update={"ensemble_weight": 0.4})
