"""gsplat's densification strategies, made right for steps that render several views."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Dict

import torch
from torch import Tensor

# A mixin: at run time its base is whichever gsplat strategy `multi_view` was given.
if TYPE_CHECKING:
    from gsplat import Strategy
else:
    Strategy = object

Info = Dict[str, Any]


def multi_view(strategy: Any) -> MultiViewStrategy:
    """Return a copy of a gsplat strategy that takes several views per step.

    Call `step_pre_backward` once per view and `step_post_backward` once per step, after the
    optimizer's. Every view then adds its own densification statistics and refinement runs once.
    The copy is still an instance of the strategy's class, with the same fields.
    """
    if isinstance(strategy, MultiViewStrategy):
        return strategy
    if isinstance(strategy, type) or not hasattr(strategy, "step_post_backward"):
        raise TypeError(f"expected a gsplat strategy such as DefaultStrategy(), got {strategy!r}")
    wrapped: MultiViewStrategy = _blank(type(strategy))
    wrapped.__dict__.update(strategy.__dict__)
    return wrapped


class MultiViewStrategy(Strategy):  # type: ignore[misc]
    """The mixin that `multi_view` adds to `DefaultStrategy`, `MCMCStrategy` or their subclasses."""

    _views: tuple[Info, ...] = ()
    _step: int | None = None
    _params: Mapping[str, Tensor] | None = None

    def step_pre_backward(
        self, params: Any, optimizers: Any, state: Info, step: int, info: Info
    ) -> None:
        """Note one view. Call it for every view, before that view's backward pass."""
        super().step_pre_backward(params, optimizers, state, step, info)
        # Trainers skip `step_post_backward` at times, say after an overflow: drop those views.
        earlier = self._views if step == self._step else ()
        self._views, self._step, self._params = (*earlier, info), step, params

    def visible(self) -> Tensor:
        """Which Gaussians any view of this step saw: the mask for `SelectiveAdam.step`."""
        views = self._noted_views()
        assert self._params is not None
        means = self._params["means"]
        mask = torch.zeros(len(means), dtype=torch.bool, device=means.device)
        for info in views:
            if _is_packed(info):
                mask.index_fill_(0, info["gaussian_ids"], True)
            else:
                mask |= (info["radii"] > 0).all(-1).reshape(-1, len(means)).any(0)
        return mask

    def step_post_backward(
        self,
        params: Any,
        optimizers: Any,
        state: Info,
        step: int,
        info: Info | None = None,
        *args: Any,
        **options: Any,
    ) -> None:
        """Add every noted view's statistics, then refine if it is time. `info` is not needed."""
        gathers_statistics = "grad2d" in state
        if gathers_statistics:
            *earlier, info = self._noted_views()
            if step < self.refine_stop_iter:
                self._add_statistics(params, optimizers, state, earlier)
            if not args:
                options["packed"] = _is_packed(info)
        super().step_post_backward(params, optimizers, state, step, info, *args, **options)
        self._views, self._params = (), None
        if gathers_statistics and 0 < step < self.refine_stop_iter and step % self.reset_every == 0:
            # gsplat 1.5.3 never reaches its own reset. Where it does, a second changes nothing.
            from gsplat.strategy.ops import reset_opa

            reset_opa(params, optimizers, state, value=2 * self.prune_opa)

    def _add_statistics(self, params: Any, optimizers: Any, state: Info, views: list[Info]) -> None:
        from gsplat import DefaultStrategy

        # At a step before the first, gsplat's callback only counts. A subclass's might do more.
        before_start = min(-1, self.refine_start_iter)
        for view in views:
            DefaultStrategy.step_post_backward(
                self, params, optimizers, state, before_start, view, packed=_is_packed(view)
            )

    def _noted_views(self) -> tuple[Info, ...]:
        if not self._views:
            raise RuntimeError(
                "this step has no views: call step_pre_backward once per view, "
                "then step_post_backward once per step, outside the loop over views"
            )
        return self._views

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {k: v for k, v in vars(self).items() if k not in ("_views", "_step", "_params")}
        return _blank, (type(self).__bases__[1],), fields


def _is_packed(info: Info) -> bool:
    return info.get("gaussian_ids") is not None


def _blank(base: type) -> Any:
    return object.__new__(_mixed_into(base))


@functools.lru_cache(maxsize=None)
def _mixed_into(base: type) -> type:
    # A subclass rather than a proxy, because trainers branch on isinstance(strategy, ...).
    return type(f"MultiView{base.__name__}", (MultiViewStrategy, base), {})
