"""A trainer taken through its budget, with evaluations along the way. Writes nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradsurgery_integrations.training import probes
from gradsurgery_integrations.training.capture import Capture
from gradsurgery_integrations.training.evaluation import Metrics, evaluate
from gradsurgery_integrations.training.recipes import require
from gradsurgery_integrations.training.settings import Settings
from gradsurgery_integrations.training.trainer import Trainer

METRICS_VERSION = 2


class Run:
    """A trainer and its scores. `evaluations` and `diagnose` change neither result nor seconds."""

    def __init__(
        self, capture: Capture, settings: Settings, *, evaluations: int = 1, diagnose: bool = False
    ) -> None:
        require("evaluations", evaluations, evaluations >= 1, "at least 1")
        self._evaluations, self._diagnose = evaluations, diagnose
        self.pinned: dict[str, Any] = {}  # recipe options that a resumed run keeps, unasked
        self.restart(capture, settings)

    def restart(self, capture: Capture, settings: Settings) -> None:
        self.trainer = self._new_trainer(capture, settings)
        self.identity = identify(capture, settings)
        self.history: list[Metrics] = []

    def _new_trainer(self, capture: Capture, settings: Settings) -> Trainer:
        return Trainer(capture, settings)

    def warm_up(self) -> None:
        """Off the clock: load the photos, compile the kernels, and fail early if a step would."""
        capture = self.trainer.capture
        capture.photos.preload(capture.train + capture.scored)
        rehearse(capture, self.trainer.settings)

    def advance(self, pause: Callable[[], bool] = lambda: False) -> None:
        """Train up to the next evaluation and make it, unless `pause` stops training first."""
        trainer, budget = self.trainer, self.trainer.settings.budget.renders
        done = trainer.renders * self._evaluations // budget
        due = -(-(done + 1) * budget // self._evaluations)
        trainer.train_until(due, pause)
        if trainer.renders >= due:
            point = evaluate(trainer)
            if self._diagnose:
                point["conflict_rate"] = probes.conflict_rates(trainer)
            if self.history:
                del self.history[-1]["views"]
            self.history.append(point)

    def finish(self, on_step: Callable[[int], object] = lambda renders: None) -> Metrics:
        """Train to the end of the budget and return the metrics."""

        def report() -> bool:
            on_step(self.trainer.renders)
            return False

        self.warm_up()
        while not self.trainer.finished:
            self.advance(report)
        return self.metrics()

    def metrics(self) -> Metrics:
        """The contents of metrics.json, once the run has finished."""
        history = [{k: v for k, v in point.items() if k != "views"} for point in self.history]
        metrics = {
            "version": METRICS_VERSION,
            **self.history[-1],
            "settings": self.identity,
            "source": self.trainer.capture.source,
            "device": self.trainer.capture.device.type,
            "history": history,
        }
        if self._diagnose:
            metrics["variance"] = probes.variance_split(self.trainer)
        return metrics

    def state_dict(self) -> dict[str, Any]:
        source = self.trainer.capture.source
        return {"history": self.history, "source": source, "trainer": self.trainer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(state["trainer"])
        self.history = state["history"]


def rehearse(capture: Capture, settings: Settings) -> None:
    """Take one step on a model that is thrown away."""
    Trainer(capture, settings).train_until(1)


def identify(capture: Capture, settings: Settings) -> dict[str, Any]:
    """Everything that decides a run's result, by name."""
    labels = {"grouping_labels": capture.labels_id(settings.recipe.grouping)}
    return capture.identity() | settings.flat(capture.device.type) | labels
