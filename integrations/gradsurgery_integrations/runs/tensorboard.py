"""A run's scores as TensorBoard events."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gradsurgery_integrations.training.evaluation import Metrics

TENSORBOARD = "tensorboard"
_OUR_MARK = ".gradsurgery"


def event_files(out: Path) -> list[Path]:
    """The event files that we wrote for the run in `out`."""
    return sorted((out / TENSORBOARD).glob(f"events.out.tfevents.*{_OUR_MARK}"))


@contextmanager
def event_log(out: Path, renders: int) -> Iterator[Callable[[Metrics], None]]:
    """A function that logs an evaluation, for a run that has done `renders` so far."""
    from torch.utils.tensorboard import SummaryWriter

    def log(point: Metrics) -> None:
        scalars = {key: point[key] for key in ("psnr", "ssim", "gaussians")}
        for name, group in point["groups"].items():
            scalars |= {f"psnr/{name}": group["psnr"], f"ssim/{name}": group["ssim"]}
        for name, rate in point.get("conflict_rate", {}).items():
            scalars[f"conflict_rate/{name}"] = rate
        for tag, value in scalars.items():
            if value is not None:
                writer.add_scalar(tag, value, point["renders"])
        writer.flush()

    # purge_step hides what a killed run logged after its last checkpoint.
    folder = str(out / TENSORBOARD)
    with SummaryWriter(folder, purge_step=renders + 1, filename_suffix=_OUR_MARK) as writer:
        yield log
