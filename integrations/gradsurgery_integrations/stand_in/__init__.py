"""Run a trainer of Inria's 3DGS family without a GPU, on our CPU rasterizer.

`python -m gradsurgery_integrations.stand_in train.py -s SCENE` runs the checkout's own script,
unchanged. It needs the `splat` extra and the repo's Python packages, but none of its CUDA
extensions. It is for trying a change on small images. Those make 3DGS grow many Gaussians for
each pixel, so raise `--densify_grad_threshold` for a run of more than 1,000 iterations.

What is stood in for:

- `diff_gaussian_rasterization`: Inria's, old and new (`antialiasing`, inverse depth,
  `SparseGaussianAdam`), Pixel-GS's (pixel counts, `depth_threshold`), Scaffold-GS's
  (`visible_filter`), Mip-Splatting's (`kernel_size`) and 3DGS-MCMC's (`compute_relocation`).
- `simple_knn` and `fused_ssim`.
- The device "cuda", which becomes the CPU, and CUDA's events, which read the clock.

What is refused, with an error that says so: 2DGS's surfels, `--compute_cov3D_python`,
Mip-Splatting's `--ray_jitter`, and settings that other forks have added.

Images follow gsplat's conventions, which differ a little from Inria's kernels: a Gaussian's alpha
is capped at 0.999 rather than 0.99, and its radius is where it fades out rather than three sigmas.
The two have not been compared on a GPU.
"""

from gradsurgery_integrations._python import require_trainer_python

require_trainer_python()

from gradsurgery_integrations.stand_in.modules import install  # noqa: E402

__all__ = ["install"]
