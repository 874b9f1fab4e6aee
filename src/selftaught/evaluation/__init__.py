"""This package scores features and predictions."""

from selftaught.evaluation.health import effective_rank, spread
from selftaught.evaluation.knn import knn_predict
from selftaught.evaluation.probes import Probe, fit_logistic, fit_ridge
from selftaught.evaluation.scores import FewLabels, Scores, accuracy, few_label_curve, score

__all__ = [
    "FewLabels",
    "Probe",
    "Scores",
    "accuracy",
    "effective_rank",
    "few_label_curve",
    "fit_logistic",
    "fit_ridge",
    "knn_predict",
    "score",
    "spread",
]
