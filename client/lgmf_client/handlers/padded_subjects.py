"""One row per listed participant, so that tensor shapes do not depend on any record.

The rounding of a matrix product depends on its row count and on each row's index. If only training
subjects had rows, one subject's diagnosis would change the last digits of all other scores, and
adversarial weights or bins could amplify that change beyond any sensitivity bound.
"""

import numpy as np
import pandas as pd
import torch

from lgmf_client.handlers.context import QueryContext
from lgmf_core.features.subjects import Column, Mask, Subjects


class PaddedSubjects:
    """The site's subjects, with a padding row for each listed participant who was excluded.

    Attributes:
        subjects: All rows, each with a label. Padding repeats the first subject's features, and
            `build_row_mask` never selects it.
    """

    def __init__(self, context: QueryContext) -> None:
        unpadded = context.subjects
        listed = [
            (site, participant_id)
            for site, site_ids in context.dataset.listed_ids.items()
            for participant_id in site_ids
        ]
        sites, participant_ids = zip(*listed, strict=True)
        index = pd.MultiIndex.from_arrays([unpadded.table[Column.SITE], unpadded.table.index])
        self._source_rows = index.get_indexer(listed)  # −1 for padding.
        rows = self._source_rows.clip(min=0)
        table = unpadded.table.iloc[rows].set_axis(participant_ids)
        table = table.assign(**{Column.SITE: sites, Column.LABEL: table[Column.LABEL].fillna(0)})
        is_identity = np.array_equal(rows, np.arange(len(unpadded)))
        blocks, windows = (
            {
                name: tensor if is_identity else tensor[torch.tensor(rows)]
                for name, tensor in group.items()
            }
            for group in (unpadded.blocks, unpadded.windows)
        )
        self.subjects = Subjects(table, blocks, windows, {})

    def build_row_mask(self, subject_mask: Mask) -> Mask:
        """Convert a mask over the unpadded subjects to a mask over the padded rows."""
        return np.asarray(subject_mask[self._source_rows] & (self._source_rows >= 0))

    def get_subject_rows(self) -> np.ndarray:
        """Return the padded row index of each unpadded subject."""
        return np.argsort(self._source_rows)[(self._source_rows < 0).sum() :]
