"""The handler that trains the brain-age encoder. Its loss uses no diagnosis."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from lgmf_client.handlers.context import QueryContext, handle_query
from lgmf_client.handlers.training_set import TrainingSet
from lgmf_core.features.harmonisation import IMAGE_BATCH_SIZE
from lgmf_core.features.preprocessing import IndexArray, split_into_chunks
from lgmf_core.features.subjects import Column, Mask
from lgmf_core.models.brain_age import AgeEstimate, GlobalLocalTransformer
from lgmf_core.protocol.messages import BrainAgeTrainQuery, BrainAgeUpdate
from lgmf_core.support.errors import RefusedError


@handle_query.register
def handle_brain_age_training(query: BrainAgeTrainQuery, context: QueryContext) -> BrainAgeUpdate:
    """Sum the loss gradient over inner folds 1 and up, and the validation terms over fold 0."""
    subjects, device = context.get_state(TrainingSet).subjects, context.dataset.device
    if (images := subjects.t1_slices) is None:
        raise RefusedError("the study has no brain-age encoder.")
    ages = subjects.scale_covariates(["age"])[:, 0].float()
    usable_mask = subjects.t1_mask & ages.isfinite().numpy()
    validation_mask = usable_mask & (context.get_state(TrainingSet).inner_folds == 0)
    training_mask = _drop_small_sites(usable_mask & ~validation_mask, context)
    encoder = GlobalLocalTransformer().to(device)
    encoder.set_weights(query.weights)
    parameters = list(encoder.parameters())

    def predict_batch(rows: IndexArray) -> tuple[AgeEstimate, Tensor]:
        indices = torch.tensor(rows)
        return encoder(images[indices].to(device).float()), ages[indices].to(device)

    gradient = torch.zeros(len(query.weights), device=device)
    validation_sums = torch.zeros(4, device=device)
    for rows in split_into_chunks(training_mask, IMAGE_BATCH_SIZE):
        estimate, age = predict_batch(rows)
        loss = estimate.compute_losses(age).sum()
        gradient += parameters_to_vector(torch.autograd.grad(loss, parameters))
    with torch.no_grad():
        for rows in split_into_chunks(validation_mask, IMAGE_BATCH_SIZE):
            estimate, age = predict_batch(rows)
            validation_sums += torch.stack([age**0, age, age**2, (estimate.age - age) ** 2]).sum(1)
    return BrainAgeUpdate(
        gradient=gradient.cpu().numpy(),
        subject_count=np.array(training_mask.sum()),
        validation_sums=validation_sums.cpu().numpy(),
    )


def _drop_small_sites(subject_mask: Mask, context: QueryContext) -> Mask:
    """Exclude sites below `privacy.smallest_group`: a gradient of few images can reveal them."""
    sites = context.get_state(TrainingSet).subjects.table[Column.SITE]
    counts = sites.map(sites[subject_mask].value_counts())
    return np.array(subject_mask & (counts >= context.study.privacy.smallest_group), dtype=bool)
