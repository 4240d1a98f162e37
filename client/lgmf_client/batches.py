"""Split a site's training subjects into subject graphs, and stack graphs of equal size."""

from itertools import groupby
from typing import NamedTuple

import numpy as np
from torch import Tensor

from lgmf_core.features.preprocessing import IndexArray, PreprocessedSubjects, split_into_chunks
from lgmf_core.features.splits import hash_subjects
from lgmf_core.features.subjects import Mask
from lgmf_core.models.inputs import ModelInput
from lgmf_core.study import Study

# Scan and edge elements per batch. One graph fills a CPU's cache, so none are stacked there.
MAX_BATCH_ELEMENTS = {"cpu": 0, "cuda": 2**26}


class GraphBatch(NamedTuple):
    """Consecutive subject graphs of one size.

    Attributes:
        rows: The subjects' row indices, graph after graph.
        inputs: The same subjects' tensors.
        labels: Shape [graph, subject].
        site_membership: Shape [graph, site, subject], 1 for the subjects of each site that has at
            least `privacy.smallest_group` of them in the graph.
    """

    rows: IndexArray
    inputs: ModelInput
    labels: Tensor
    site_membership: Tensor


def build_batches(
    subjects: PreprocessedSubjects, study: Study, training_mask: Mask
) -> list[GraphBatch]:
    """Assign subjects to graphs of at most `training.graph_size`, which bounds time and memory."""
    order = np.argsort(hash_subjects(subjects.subjects, study, "graph"))
    graphs = split_into_chunks(order[training_mask[order]], study.training.graph_size)
    batches = []
    for graph_size, group in groupby(graphs, len):
        rows = np.stack(list(group))
        scans = subjects.build_inputs(rows[0, :1]).scans
        row_elements = graph_size + sum(tensor.numel() for atlas in scans for tensor in atlas)
        batch_size = max(MAX_BATCH_ELEMENTS[subjects.device.type] // (row_elements * graph_size), 1)
        for graph_indices in split_into_chunks(np.arange(len(rows)), batch_size):
            batches.append(_build_batch(subjects, study, rows[graph_indices]))
    return batches


def _build_batch(subjects: PreprocessedSubjects, study: Study, rows: IndexArray) -> GraphBatch:
    inputs = subjects.build_inputs(rows.ravel())
    membership = inputs.site.view(len(rows), 1, -1) == inputs.site.unique()[:, None]
    # The adversary's gradient reveals a site's mean embedding, so a very small site is excluded.
    membership &= membership.sum(2, keepdim=True) >= study.privacy.smallest_group
    labels = subjects.to_tensor(subjects.subjects.labels[rows])
    return GraphBatch(rows.ravel(), inputs, labels, membership.float())
