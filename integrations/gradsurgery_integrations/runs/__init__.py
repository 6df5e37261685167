"""A run's folder: checkpoints, exports, reports, and comparisons of several runs."""

from gradsurgery_integrations._python import require_trainer_python

require_trainer_python()
