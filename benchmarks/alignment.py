"""Measure what CMD, the site adversary and the prototypes do on a cohort, with one site held out.

Site accuracy is that of a linear discriminant on the GNN's embeddings, fitted on its training
subjects and scored on its validation subjects, less the largest site's share. A gain is the default
model's AUROC at the held-out site less the row's, with a paired 95% interval.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from lgmf_core.cohort.reading import find_sites
from lgmf_core.features.splits import split_subjects
from lgmf_core.features.subjects import extract_features
from lgmf_core.models import losses
from lgmf_core.scoring.global_model import GlobalScorer
from lgmf_core.stats.bootstrap import compute_resampled_aurocs, draw_bootstrap_weights
from lgmf_core.study import Study
from lgmf_server.simulation.simulator import simulate
from parts import format_gain

VARIANTS = {
    "default": {},
    "cmd=0": {"losses.cmd": 0},
    "cmd=0.05": {"losses.cmd": 0.05},
    "cmd=1": {"losses.cmd": 1},
    "adversary=0": {"losses.adversary": 0},
    "adversary=1": {"losses.adversary": 1},
    "no-library": {"library.enabled": False},
}
SMALL_SITE_SIZE = 8


@torch.no_grad()
def embed_site(model, subjects):
    """Return the site's embeddings, and the mask of those that validated the GNN."""
    validation_mask = split_subjects(subjects, model.study, model.fold).inner_folds == 0
    scorer = GlobalScorer(model, subjects, ~validation_mask, np.ones_like(validation_mask))
    order = np.argsort(validation_mask, kind="stable")
    nodes = scorer.gnn.embed_subjects(scorer.preprocess_subjects(subjects).build_inputs(order))
    prototypes = torch.tensor(model.graph_model.prototypes)
    output = scorer.gnn.classify_nodes(nodes, int((~validation_mask).sum()), prototypes)
    return output.embedding, validation_mask[order]


def measure_alignment(model, subjects_by_site):
    """Return the site accuracy above chance, and the sites' mean CMD, on validation subjects."""
    embeddings, masks = zip(*(embed_site(model, site) for site in subjects_by_site), strict=True)
    sites = np.repeat(range(len(masks)), list(map(len, masks)))
    embeddings, mask = torch.cat(embeddings), np.concatenate(masks)
    probe = LinearDiscriminantAnalysis().fit(embeddings[~mask].numpy(), sites[~mask])
    counts = np.bincount(sites[mask], minlength=len(masks))
    accuracy = probe.score(embeddings[mask].numpy(), sites[mask]) - counts.max() / counts.sum()
    membership = torch.tensor(sites[mask] == np.arange(len(masks))[:, None]).float()
    global_moments = losses.compute_central_moments(losses.compute_power_sums(embeddings[mask]))
    site_moments = losses.compute_site_moments(embeddings[mask], membership)
    return accuracy, np.average(
        losses.compute_cmd_loss(site_moments, global_moments), weights=counts
    )


def bootstrap_new_site(model, subjects, case_count):
    """Resample the global model's AUROC at a site whose first subjects are its only cases."""
    rows = np.arange(len(subjects))
    scorer = GlobalScorer(model, subjects, rows < case_count, rows < case_count)
    patients = subjects.select_rows(rows >= SMALL_SITE_SIZE)
    logits = scorer.score_subjects(scorer.preprocess_subjects(patients)).logit
    weights = draw_bootstrap_weights(len(patients))
    return compute_resampled_aurocs(logits, patients.labels, np.zeros(len(patients)), weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="one directory for each site")
    parser.add_argument("site", help="the site to hold out")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=[*VARIANTS][1:])
    arguments = parser.parse_args()
    loaders, subjects, default_aurocs = find_sites(arguments.data), {}, None
    study = Study().changed({"evaluation": {"split": "external", "external_site": arguments.site}})
    print("| Variant | Round | Site accuracy | CMD | AUROC | Gain with no cases | With 8 |")
    for name in ("default", *arguments.variants):
        outcome = simulate(study.changed(VARIANTS[name]), loaders, metrics_only=True)
        model = outcome.model
        subjects = subjects or {
            site: extract_features(load(), model.study, model.layout, site)
            for site, load in loaders.items()
        }
        training_sites = [subjects[site] for site in subjects if site != arguments.site]
        accuracy, cmd = measure_alignment(model, training_sites)
        aurocs = [
            bootstrap_new_site(model, subjects[arguments.site], case_count)
            for case_count in (0, SMALL_SITE_SIZE)
        ]
        default_aurocs = default_aurocs or aurocs
        cells = [name, outcome.histories[0].best_round, f"{accuracy:.2f}", f"{cmd:.3f}"]
        cells += [f"{aurocs[0][0]:.3f}", *map(format_gain, default_aurocs, aurocs, strict=True)]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
