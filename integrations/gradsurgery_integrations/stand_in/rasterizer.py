"""`diff_gaussian_rasterization.GaussianRasterizer`, on the CPU rasterizer."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gradsurgery_integrations.raster import pixel_counts, rasterization
from gradsurgery_integrations.stand_in.deferred import deferred
from gradsurgery_integrations.stand_in.settings import GaussianRasterizationSettings


class GaussianRasterizer(nn.Module):
    """Gives the image and the radii, and the third value of those forks that have one."""

    reports_use = False

    def __init__(self, raster_settings: GaussianRasterizationSettings) -> None:
        super().__init__()
        self.raster_settings = raster_settings

    def forward(
        self,
        means3D: Tensor,
        means2D: Tensor,
        opacities: Tensor,
        shs: Tensor | None = None,
        colors_precomp: Tensor | None = None,
        scales: Tensor | None = None,
        rotations: Tensor | None = None,
        cov3D_precomp: Tensor | None = None,
        dc: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        settings = self.raster_settings
        shapes = self._shapes(scales, rotations, cov3D_precomp)
        draw = functools.partial(self._draw, means3D, means2D, *shapes, opacities.reshape(-1))
        if (shs is None) == (colors_precomp is None):
            raise ValueError("give either shs or colors_precomp")
        if shs is None:
            image, info = draw(colors_precomp, None, settings.bg[None])
        else:
            image, info = draw(
                shs if dc is None else (dc, shs), settings.sh_degree, settings.bg[None]
            )
        radii = _radii(info)

        def inverse_depth() -> Tensor:
            nearness = 1 / settings.depths(means3D).clamp_min(1e-6)
            return draw(nearness[:, None].expand(-1, 3), None, None)[0][:1]

        if settings.antialiasing is not None:
            return image, radii, deferred(inverse_depth)
        if settings.counts_pixels:
            return image, radii, pixel_counts(info).T
        if self.reports_use:
            return image, radii, pixel_counts(info)[0] > 0
        return image, radii

    @torch.no_grad()
    def visible_filter(
        self,
        means3D: Tensor,
        scales: Tensor | None = None,
        rotations: Tensor | None = None,
        cov3D_precomp: Tensor | None = None,
    ) -> Tensor:
        """Scaffold-GS's: the radii that opaque Gaussians of these shapes would have."""
        shapes = self._shapes(scales, rotations, cov3D_precomp)
        opacities, colors = torch.ones(len(means3D)), torch.zeros_like(means3D)
        view = self.raster_settings.for_gsplat()
        return _radii(rasterization(means3D, *shapes, opacities, colors, **view)[2])

    def _shapes(
        self, scales: Tensor | None, rotations: Tensor | None, covariances: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if scales is None or rotations is None or covariances is not None:
            raise NotImplementedError(
                "the CPU stand-in takes scales and rotations, not covariances: "
                "drop --compute_cov3D_python"
            )
        return rotations, scales * self.raster_settings.scale_modifier

    def _draw(
        self,
        means: Tensor,
        screen_points: Tensor,
        quats: Tensor,
        scales: Tensor,
        opacities: Tensor,
        colors: Any,
        sh_degree: int | None,
        backgrounds: Tensor | None,
    ) -> tuple[Tensor, dict[str, Any]]:
        settings, pulls = self.raster_settings, list[Tensor]()
        images, _, info = rasterization(
            _with_screen_gradient(means, screen_points, pulls), quats, scales, opacities, colors,
            sh_degree=sh_degree, backgrounds=backgrounds, **settings.for_gsplat(),
        )  # fmt: skip
        centres = info["means2d"]

        def note_pull(gradients: tuple[Tensor, ...], _: Any) -> None:
            pull = nn.functional.pad(gradients[0][0] * settings.half_size(), (0, 1))
            if settings.kernel_size is not None:
                pull[:, 2] = centres.absgrad[0] @ settings.half_size()
            if settings.depth_threshold is not None:
                nearness = settings.depths(means.detach()) / settings.depth_threshold
                pull *= nearness.square().clamp_max(1)[:, None]
            pulls.append(pull)

        if images.grad_fn is not None and centres.requires_grad:
            images.grad_fn.register_hook(note_pull)  # on `centres`, it would keep itself alive
        return images[0].permute(2, 0, 1).contiguous(), info


def _radii(info: dict[str, Any]) -> Tensor:
    return torch.maximum(*info["radii"][0].unbind(dim=1))


class _ScreenGradient(torch.autograd.Function):
    """Passes the means on, and gives `means2D` the gradient that densification reads from it."""

    @staticmethod
    def forward(ctx: Any, means: Tensor, screen_points: Tensor, pulls: list[Tensor]) -> Tensor:
        ctx.pulls = pulls
        return means.view_as(means)

    @staticmethod
    def backward(ctx: Any, d_means: Tensor) -> tuple[Tensor | None, ...]:
        pull = ctx.pulls.pop()
        return d_means, pull if ctx.needs_input_grad[1] else None, None


_with_screen_gradient: Callable[..., Tensor] = _ScreenGradient.apply
