"""Whether groups' gradients differ by more than their samples do."""

from gradsurgery.variance.estimator import VarianceEstimator
from gradsurgery.variance.split import VarianceSplit

__all__ = ["VarianceEstimator", "VarianceSplit"]
