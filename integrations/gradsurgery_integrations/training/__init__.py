"""The training of one model, which writes no files. Light to import, so that help is quick."""

from gradsurgery_integrations._python import require_trainer_python

require_trainer_python()
