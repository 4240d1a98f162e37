"""Split a site into past cases and new patients."""

from dataclasses import replace

import numpy as np

import toy


def select_rows(site, rows):
    rows = np.arange(len(site))[rows]
    return replace(
        site,
        participants=site.participants.iloc[rows],
        series={atlas: [scans[row] for row in rows] for atlas, scans in site.series.items()},
        anatomy=site.anatomy.iloc[rows],
    )


def remove_diagnoses(site, rows=slice(None)):
    diagnosis = site.participants["diagnosis"].copy()
    diagnosis.iloc[rows] = None
    return toy.assign_columns(site, diagnosis=diagnosis, diagnosis_as_written=diagnosis)


def rename_subjects(site, names):
    index = site.participants.index.map(dict(zip(site.participants.index, names, strict=True)))
    return replace(
        site, participants=site.participants.set_axis(index), anatomy=site.anatomy.set_axis(index)
    )


def predict_probabilities(predictor, patients):
    return predictor.predict(patients).table().set_index("participant_id")["probability"]


def convert_to_connectivity(site):
    matrices = {
        atlas: [np.corrcoef(scan.T).astype(np.float32) for scan in scans]
        for atlas, scans in site.series.items()
    }
    return replace(site, series=matrices, connectivity_only=tuple(matrices))
