"""Use a trained model at a hospital: `Predictor(model, cases).predict(patients)`."""

from lgmf_client.prediction.predictor import Predictor
from lgmf_client.prediction.results import Connection, Prediction, Predictions, SimilarCase

__all__ = ["Connection", "Prediction", "Predictions", "Predictor", "SimilarCase"]
