"""Gradient surgery in Hugging Face's Trainer, and in the trainers built on it, such as TRL's."""

from gradsurgery_integrations.huggingface.trainer import ReconciledTrainer, TaskLosses

__all__ = ["ReconciledTrainer", "TaskLosses"]
