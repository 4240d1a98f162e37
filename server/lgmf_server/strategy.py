"""The strategy that trains the GNN: the round loop, with and without differential privacy.

Flower's own strategies read each client's update. This one sees only their sum, through secure
aggregation, so it sends queries through an `Aggregator` rather than a Grid.
"""

import logging
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri

from lgmf_core.features.preprocessing import build_gnn
from lgmf_core.models import losses
from lgmf_core.models.lgmf_gnn import LOCAL_PARAMETERS, SPARSE_PARAMETERS
from lgmf_core.models.scan_branch import EDGE_LOGIT_RANGE
from lgmf_core.privacy.prototypes import compute_prototypes
from lgmf_core.protocol import messages
from lgmf_core.stats.calibration import Calibration, compute_uncalibrated_loss, fit_calibration
from lgmf_core.stats.histograms import Bins, FloatArray, denoise_histogram
from lgmf_core.study import TrainingStage
from lgmf_core.trained import GraphModel
from lgmf_server.aggregation.aggregator import DivergedError
from lgmf_server.training.budget import Release
from lgmf_server.training.context import FoldContext
from lgmf_server.training.optimisers import ServerOptimiser
from lgmf_server.training.ridge import LinearFit

log = logging.getLogger(__name__)

VALIDATION_INTERVAL = 5
MAX_ROUNDS = 500
LOCAL_STAGE_ROUNDS = 20
# A GNN without an edge readout can stay long on its first plateau, unless it fits a residual.
EARLY_STOPPING_ROUNDS, FAST_EARLY_STOPPING_ROUNDS = 40, 10
MIN_LOSS_IMPROVEMENT = 1e-3
MAX_ABSOLUTE_WEIGHT = 1e6
PRIVATE_ROUNDS, PROBED_PRIVATE_ROUNDS, RESIDUAL_PRIVATE_ROUNDS = 10, 8, 3
EDGE_ERROR_RATE = 0.02  # The probability that noise alone makes any edge feature significant.
MAX_SIGNIFICANT_EDGES = 32
SUFFICIENT_Z = 8.0  # Of the largest gradient entry in each round, for mirror descent's full step.
EXPECTED_SITE_SHIFT = 0.2  # The distance between a site's mean embedding and the global mean.

type LearningCurves = dict[str, list[tuple[int, float]]]


class FittedGraphModel(NamedTuple):
    """The best round's model. `validation_model` has the out-of-fold component model instead."""

    model: GraphModel
    validation_model: GraphModel
    round_count: int
    best_round: int
    curves: LearningCurves


class GnnStrategy:
    """Trains the GNN until the validation loss stops improving, and keeps the best round.

    Args:
        context: The fold's aggregator, plan and global statistics.
        component_fit: The component model, if any. The GNN then fits its residual.
    """

    validation_bins = Bins.from_sinh_grid(256, linear_range=0.02, limit=20)
    z_inflation = 1.5  # Sampling variance differs between edge features, and DP noise does not.

    def __init__(self, context: FoldContext, component_fit: LinearFit | None) -> None:
        self._context, self._study, self._component_fit = context, context.study, component_fit
        self._out_of_fold_model = component_fit.out_of_fold_model if component_fit else None
        self._fixed_round_count = self._study.training.rounds
        layout = context.global_statistics.restrict_layout(context.plan.layout)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self._study.seed)
            model = build_gnn(self._study, layout, context.global_statistics)
        self._weights: FloatArray = model.get_weights()
        self._local_mask = model.get_parameter_mask(LOCAL_PARAMETERS)
        self._sparse_mask = model.get_parameter_mask(SPARSE_PARAMETERS)
        # A journal of a TAGCN without an edge readout holds gradients of another length.
        self._label = "gnn" if model.edge_readouts else "graph"
        self._private_loss_scale, self._gradient_noise_std = model.private_loss_scale, 0.0
        prototype_shape = 0, len(layout.modalities), self._study.model.width
        self._prototypes: FloatArray = np.zeros(prototype_shape, np.float32)
        self._edge_z_scores: tuple[tuple[int, float], ...] = ()
        self._global_moments: FloatArray | None = None
        self._optimiser = ServerOptimiser(self._study.training, self._sparse_mask)
        self._curves: LearningCurves = {"training loss": [], "validation loss": [], "CMD": []}

    def start(self) -> FittedGraphModel:
        """Run the round loop.

        Raises:
            DivergedError: If training diverges before any round has been validated.
        """
        learns_at_once = self._component_fit or self._sparse_mask.any()
        stopping_rounds = FAST_EARLY_STOPPING_ROUNDS if learns_at_once else EARLY_STOPPING_ROUNDS
        last_round = self._fixed_round_count or (
            self._local_stage_rounds + VALIDATION_INTERVAL + stopping_rounds
        )
        best_model, best_round, server_round = None, 0, 0
        while server_round < min(last_round, self._fixed_round_count or MAX_ROUNDS):
            server_round += 1
            self._context.report_progress("graph model", server_round, last_round)
            try:
                self.train_round(server_round)
                if not self._is_validation_round(server_round):
                    continue
                model = self.validate_round(server_round)
            except DivergedError:
                if best_model is None:
                    raise DivergedError(
                        f"Training diverged in round {server_round}. Lower the study's learning "
                        "rates: training.learning_rate and training.local_learning_rate."
                    ) from None
                log.warning(
                    "Training diverged in round %d; round %d is kept.", server_round, best_round
                )
                break
            loss = model.calibration.loss
            if best_model and loss < best_model.calibration.loss - MIN_LOSS_IMPROVEMENT:
                last_round = self._fixed_round_count or server_round + stopping_rounds
            if not best_model or loss < best_model.calibration.loss:
                best_model, best_round = model, server_round
        assert best_model
        component_model = self._component_fit and self._component_fit.model
        final_model = best_model.model_copy(update={"component_model": component_model})
        return FittedGraphModel(final_model, best_model, server_round, best_round, self._curves)

    def train_round(self, server_round: int) -> None:
        """Aggregate the sites' gradients at the global weights, and take one optimiser step."""
        stage = self._get_stage(server_round)
        if stage != self._get_stage(max(server_round - 1, 1)):
            self._optimiser = ServerOptimiser(self._study.training, self._sparse_mask)
        if server_round in self._get_prototype_rounds():
            self.aggregate_prototypes(server_round)
        gradient = self.aggregate_train(server_round, stage)
        if server_round == 1:
            self._edge_z_scores = self._find_significant_edges(gradient)
        gradient = gradient + self._study.training.weight_decay * self._weights
        trainable_mask = np.where(
            self._local_mask, stage != TrainingStage.GLOBAL, stage != TrainingStage.LOCAL
        )
        weights = self._optimiser.compute_weights(self._weights, gradient, self._gradient_noise_std)
        weights = np.where(trainable_mask, weights, self._weights)
        if not np.abs(weights).max() < MAX_ABSOLUTE_WEIGHT:
            raise DivergedError
        self._weights = weights.astype(np.float32)

    def aggregate_train(self, server_round: int, stage: TrainingStage) -> FloatArray:
        """Return the mean gradient over all subjects, and update CMD's global moments."""
        query = messages.TrainQuery(
            subject_count=sum(self._context.plan.subject_counts),
            round_index=server_round,
            weights=self._weights,
            prototypes=self._prototypes,
            component_model=self._out_of_fold_model,
            moments=self._global_moments,
            stage=stage,
        )
        update = self._context.aggregate_query(f"{self._label} round {server_round}", query)
        subject_count = max(float(update.subject_count), 1)
        self._curves["training loss"].append((server_round, float(update.loss) / subject_count))
        if update.cmd:
            self._curves["CMD"].append((server_round, float(update.cmd) / subject_count))
        power_sums = torch.tensor(update.power_sums)
        self._global_moments = losses.compute_central_moments(power_sums).numpy()
        return np.asarray(update.gradient / subject_count)

    def aggregate_prototypes(self, server_round: int) -> None:
        """Replace the prototypes by noised group means of the current node features."""
        query = messages.PrototypeQuery(weights=self._weights)
        label, statistics = f"library {server_round}", self._context.global_statistics
        sums, _ = self._context.aggregate_release(label, query, Release.PROTOTYPES)
        self._prototypes = compute_prototypes(
            sums.values, statistics.subject_count, statistics.prevalence, self._study.model.width
        )

    def validate_round(self, server_round: int) -> GraphModel:
        """Return the current model, whose calibration holds its validation loss."""
        calibration = self.aggregate_evaluate(server_round)
        self._curves["validation loss"].append((server_round, calibration.loss))
        return GraphModel(
            weights=self._weights,
            prototypes=self._prototypes,
            calibration=calibration,
            edge_z_scores=self._edge_z_scores,
            component_model=self._out_of_fold_model,
        )

    def aggregate_evaluate(self, server_round: int) -> Calibration:
        """Aggregate a histogram of validation logits, and return their calibration and loss."""
        bins = self.validation_bins
        query = messages.GnnValidationQuery(
            weights=self._weights,
            prototypes=self._prototypes,
            component_model=self._out_of_fold_model,
            bins=bins,
        )
        label = f"{self._label} validation {server_round}"
        histogram, noise_std = self._context.aggregate_release(label, query, Release.VALIDATION)
        if self._component_fit:  # It is already calibrated, on five times as many subjects.
            loss = compute_uncalibrated_loss(histogram.values, bins)
            calibration = self._component_fit.model.calibration.to_identity(loss)
            controls, patients = histogram.values @ bins.centres / histogram.values.sum(1).clip(1)
            return calibration.add_separation(max(patients - controls - calibration.separation, 0))
        prevalence = self._context.global_statistics.prevalence
        return fit_calibration(denoise_histogram(histogram.values, noise_std), bins, prevalence)

    def _find_significant_edges(self, gradient: FloatArray) -> tuple[tuple[int, float], ...]:
        """Test the edge readouts' first gradient. A positive z means higher in patients."""
        entries = gradient[self._sparse_mask]
        if not entries.any():
            return ()
        z = -entries / np.sqrt(np.mean(entries**2))
        critical_value = -self.z_inflation * ndtri(EDGE_ERROR_RATE / 2 / len(z))
        indices = np.argsort(-np.abs(z), kind="stable")[:MAX_SIGNIFICANT_EDGES].tolist()
        return tuple(
            (index, float(z[index])) for index in indices if abs(z[index]) > critical_value
        )

    @property
    def _local_stage_rounds(self) -> int:
        if self._study.training.schedule == "end_to_end" or self._study.model.name != "lgmf":
            return 0
        return self._fixed_round_count // 2 if self._fixed_round_count else LOCAL_STAGE_ROUNDS

    def _get_stage(self, server_round: int) -> TrainingStage:
        if not self._local_stage_rounds:
            return TrainingStage.BOTH
        is_local = server_round <= self._local_stage_rounds
        return TrainingStage.LOCAL if is_local else TrainingStage.GLOBAL

    def _is_validation_round(self, server_round: int) -> bool:
        is_due = server_round % VALIDATION_INTERVAL == 0 or server_round == self._fixed_round_count
        return is_due and self._get_stage(server_round) != TrainingStage.LOCAL

    def _get_prototype_rounds(self) -> set[int]:
        """Spread the releases over the first rounds in which the subject GNN trains."""
        if not self._study.has_prototypes:
            return set()
        first_round = self._local_stage_rounds + 1
        last_round = self._fixed_round_count or first_round + FAST_EARLY_STOPPING_ROUNDS
        rounds = np.linspace(first_round, last_round, self._study.library.releases + 2)[1:-1]
        return set(map(int, rounds))


class PrivateGnnStrategy(GnnStrategy):
    """Trains the GNN on clipped and noised gradients, for a fixed number of rounds.

    Early stopping would spend more than it gains. If a component model follows, the first gradient
    is a probe on a small budget. Unless it shows a significant edge feature, the GNN keeps its
    initial weights, which add nothing to the logit, and the component model gets the rest.
    """

    validation_bins = Bins.from_sinh_grid(10, linear_range=0.2, limit=3)
    z_inflation = 1.0

    def __init__(self, context: FoldContext) -> None:
        super().__init__(context, None)
        self._is_residual = context.plan.privacy_mode.has_component_model
        default_rounds = PRIVATE_ROUNDS
        if self._is_residual:
            default_rounds = (
                PROBED_PRIVATE_ROUNDS if self._sparse_mask.any() else RESIDUAL_PRIVATE_ROUNDS
            )
        self._fixed_round_count = self._fixed_round_count or default_rounds
        shape = len(context.plan.subject_counts), losses.MOMENT_COUNT, self._study.model.width
        self._cmd_slopes: FloatArray = np.zeros(shape, np.float32)
        self._probe: FloatArray | None = None
        self._budget_scale = 1.0

    def start(self) -> FittedGraphModel:
        """Run the probe, if there is one, and then the round loop."""
        if not (self._is_residual and self._sparse_mask.any()):
            return super().start()
        self._probe = self._aggregate_gradient("gnn probe", self._get_stage(1), Release.PROBE)
        if not (significant_edges := self._find_significant_edges(self._probe)):
            model = self.validate_round(0)
            return FittedGraphModel(model, model, 0, 0, self._curves)
        _, max_z = significant_edges[0]
        self._budget_scale = float(np.clip((SUFFICIENT_Z / max_z) ** 2, 0.5, 2))
        return super().start()

    def aggregate_train(self, server_round: int, stage: TrainingStage) -> FloatArray:
        """Return the noised mean of the subjects' clipped gradients."""
        assert self._fixed_round_count
        if server_round == 1 and self._probe is not None:
            return self._probe
        if server_round == self._first_paid_round and self._study.has_cmd:
            self._cmd_slopes = self._estimate_cmd_slopes()
        skipped_rounds = self._first_paid_round - 1
        return self._aggregate_gradient(
            f"{self._label} round {server_round}",
            stage,
            Release.GNN,
            server_round - skipped_rounds,
            self._fixed_round_count - skipped_rounds,
        )

    def aggregate_evaluate(self, server_round: int) -> Calibration:
        """Without a component model, validate. With one, estimate the separation from the probe."""
        if not self._is_residual:
            return super().aggregate_evaluate(server_round)
        separation, prevalence = 0.0, self._context.global_statistics.prevalence
        if self._probe is not None:
            # At zero weights, the gradient is −p(1 − p) times the difference in mean features.
            scale = self._private_loss_scale * (1 + self._study.losses.local)
            differences = -self._probe / (scale * prevalence * (1 - prevalence))
            separation = float((self._weights * differences)[self._sparse_mask].sum())
        separation = min(max(separation, 0), 2 * EDGE_LOGIT_RANGE)
        return Calibration(slope=1, intercept=0, loss=0, logit_std=0, separation=separation)

    @property
    def _first_paid_round(self) -> int:
        return 1 if self._probe is None else 2

    def _is_validation_round(self, server_round: int) -> bool:
        return server_round == self._fixed_round_count

    def _get_prototype_rounds(self) -> set[int]:
        """After a probe, wait until the node features carry the edge readout's logit."""
        assert self._fixed_round_count
        server_round = 1 if self._probe is None else max(self._fixed_round_count - 1, 1)
        return {server_round} if self._study.has_prototypes else set()

    def _aggregate_gradient(
        self, label: str, stage: TrainingStage, release: Release, step: int = 1, step_count: int = 1
    ) -> FloatArray:
        query = messages.DpGnnGradientQuery(
            weights=self._weights,
            prototypes=self._prototypes,
            component_model=None,
            cmd_gradients=self._cmd_slopes,
            stage=stage,
        )
        total, noise_std = self._context.aggregate_release(
            label, query, release, step, step_count, self._budget_scale
        )
        subject_count = self._context.global_statistics.subject_count
        self._gradient_noise_std = noise_std / subject_count
        return total.values / subject_count

    def _estimate_cmd_slopes(self) -> FloatArray:
        """Return [site, 5, d] slopes, shrunk by the noise in each site's moments."""
        context, listed_counts = self._context, np.array(self._context.plan.subject_counts)
        query = messages.EmbeddingMomentsQuery(weights=self._weights, prototypes=self._prototypes)
        sums, noise_std = context.aggregate_release("moments", query, Release.MOMENTS)
        counts = listed_counts * context.global_statistics.subject_count / listed_counts.sum()
        power_sums = np.insert(sums.values / query.power_norm, 0, counts[:, None], axis=1)
        global_moments = losses.compute_central_moments(torch.tensor(power_sums.sum(0)))
        slopes = np.stack(
            [losses.compute_cmd_slopes(site, global_moments) for site in torch.tensor(power_sums)]
        )
        errors = noise_std / query.power_norm * power_sums.shape[2] ** 0.5 / np.maximum(counts, 1)
        shrinkage = 1 / (1 + (errors / EXPECTED_SITE_SHIFT) ** 2)
        norms = np.maximum(np.linalg.norm(slopes, axis=(1, 2)), 1)
        return np.asarray(slopes * (shrinkage / norms)[:, None, None], dtype=np.float32)
