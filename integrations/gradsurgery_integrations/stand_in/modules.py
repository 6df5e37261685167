"""The stand-ins, under the names that the repos import."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gradsurgery_integrations.stand_in import extensions
from gradsurgery_integrations.stand_in.devices import redirect_cuda
from gradsurgery_integrations.stand_in.rasterizer import GaussianRasterizer
from gradsurgery_integrations.stand_in.settings import GaussianRasterizationSettings


def install() -> None:
    """Put the stand-ins in place for the rest of this process. Call it before importing the repo.

    It changes torch: whatever asks for a CUDA device gets the CPU, even where there is a GPU.
    """
    redirect_cuda()

    class Rasterizer(GaussianRasterizer):
        pass

    def on_import(name: str) -> Any:
        if name != "compute_relocation":
            raise AttributeError(f"the CPU stand-in for diff_gaussian_rasterization has no {name}")
        # 3DGS-MCMC's settings are the original ones. Only this import tells it apart.
        Rasterizer.reports_use = True
        return extensions.compute_relocation

    _add(
        "diff_gaussian_rasterization",
        GaussianRasterizationSettings=GaussianRasterizationSettings,
        GaussianRasterizer=Rasterizer,
        SparseGaussianAdam=extensions.SparseGaussianAdam,
        __getattr__=on_import,
    )
    _add("diff_surfel_rasterization", __getattr__=_refuse_surfels)
    _add("simple_knn", _C=_add("simple_knn._C", distCUDA2=extensions.squared_gaps))
    _add("fused_ssim", fused_ssim=extensions.fused_ssim)


def _add(name: str, **members: Any) -> ModuleType:
    module = sys.modules[name] = ModuleType(name, "A CPU stand-in from gradsurgery.")
    vars(module).update(members, __spec__=ModuleSpec(name, None))
    return module


def _refuse_surfels(name: str) -> None:
    if not name.startswith("Gaussian"):  # tools look through every module for other names
        raise AttributeError(name)
    raise ImportError("the CPU stand-in draws 3D Gaussians only; 2DGS's surfels need a GPU")
