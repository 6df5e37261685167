"""A trainer's one-view `DataLoader`, turned into a source of named groups."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from gradsurgery_integrations.cameras import AltitudeBalancedSampler

_LOADER_SETTINGS = (
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


def view_batches(
    loader: DataLoader[Any], sampler: AltitudeBalancedSampler
) -> Iterator[dict[str, Any]]:
    """Endless `{group name: batch of one view}`, loaded as `loader` would, in `sampler`'s order.

    The views of a step are collated apart, so they may differ in size.
    """
    if loader.batch_size != 1:
        raise ValueError(
            f"expected a DataLoader with batch_size=1, found {loader.batch_size}: each view is a "
            "group, so give the sampler views_per_step instead"
        )
    views, cameras = len(loader.dataset), len(sampler.regimes.labels)  # type: ignore[arg-type]
    if views != cameras:
        raise ValueError(
            f"the data set has {views} views but the sampler has {cameras} cameras; "
            "build the sampler from the training views alone"
        )
    steps = DataLoader(
        loader.dataset,
        batch_sampler=sampler,
        collate_fn=partial(_collate_apart, loader.collate_fn),
        **{name: getattr(loader, name) for name in _LOADER_SETTINGS},
    )
    return (dict(zip(names, batches)) for names, batches in sampler.track(steps))


def _collate_apart(collate: Callable[[list[Any]], Any], samples: list[Any]) -> list[Any]:
    return [collate([sample]) for sample in samples]
