"""A dense rasterizer on gsplat's torch projection and harmonics, and scenes to try it on."""

import torch
from gsplat.cuda import _torch_impl as oracle

PARAMETERS = ("means", "quats", "scales", "opacities", "colors")


def random_scene(count=150, cameras=2, width=45, height=37, sh_degree=3, seed=0, size=0.12):
    """Arguments for `rasterization`. Some Gaussians are off screen, behind, faint or opaque."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(*shape, generator=generator)

    viewmats = torch.eye(4).repeat(cameras, 1, 1)
    twist = 0.2 * normal(cameras, 3, 3)
    viewmats[:, :3, :3] = torch.linalg.matrix_exp(twist - twist.mT)
    viewmats[:, :3, 3] = 0.2 * normal(cameras, 3) + torch.tensor([0, 0, 3.0])
    intrinsics = [[0.9 * width, 0, 0.47 * width], [0, 0.8 * width, 0.55 * height], [0, 0, 1]]
    return {
        "means": 1.3 * normal(count, 3),
        "quats": normal(count, 4),
        "scales": size * (0.8 * normal(count, 3)).exp(),
        "opacities": (4 * normal(count) + 1).sigmoid(),
        "colors": normal(count, 3).sigmoid() if sh_degree is None else 0.5 * normal(count, 16, 3),
        "viewmats": viewmats,
        "Ks": torch.tensor(intrinsics).repeat(cameras, 1, 1),
        "width": width,
        "height": height,
        "sh_degree": sh_degree,
        "backgrounds": normal(cameras, 3).sigmoid(),
    }


def dense_rasterization(
    means,
    quats,
    scales,
    opacities,
    colors,
    viewmats,
    Ks,
    width,
    height,
    sh_degree,
    backgrounds,
    near_plane=0.01,
    far_plane=1e10,
    radius_clip=0.0,
    eps2d=0.3,
    rasterize_mode="classic",
):
    """Every Gaussian at every pixel. `info["offsets"]` holds the per-pixel terms of absgrad."""
    covars, _ = oracle._quat_scale_to_covar_preci(quats, scales, True, False)
    _, means2d, depths, conics, compensations = oracle._fully_fused_projection(
        means, covars, viewmats, Ks, width, height, eps2d, near_plane, far_plane, True
    )
    opacities = (
        opacities * compensations
        if rasterize_mode == "antialiased"
        else opacities.expand_as(depths)
    )
    a, b, c = conics.unbind(-1)
    extent = (2 * (255 * opacities).log()).sqrt().clamp_max(3.33)
    radii = (
        extent[..., None] * (torch.stack([c, a], -1) / (a * c - b * b)[..., None]).sqrt()
    ).ceil()
    on_screen = (means2d + radii > 0) & (means2d - radii < torch.tensor([width, height]))
    seen = (
        on_screen.all(-1)
        & (radii > radius_clip).any(-1)
        & (depths >= near_plane)
        & (depths <= far_plane)
    )
    if sh_degree is not None:
        directions = means - viewmats.inverse()[:, None, :3, 3]
        per_camera = colors.expand(len(viewmats), -1, -1, -1)
        colors = (oracle._spherical_harmonics(sh_degree, directions, per_camera) + 0.5).clamp_min(0)

    pixels = torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(-1) + 0.5
    offsets = means2d[:, :, None] - pixels
    dx, dy = offsets.unbind(-1)
    sigma = 0.5 * (a[..., None] * dx**2 + c[..., None] * dy**2) + b[..., None] * dx * dy
    alpha = (opacities[..., None] * (-sigma.clamp_min(0)).exp()).clamp_max(0.999)
    alpha = alpha * (seen[..., None] & (alpha >= 1 / 255))
    order = depths.float().argsort(dim=1, stable=True)[..., None]
    alpha = alpha.take_along_dim(order, 1)
    after = (1 - alpha).cumprod(1)
    weights = (alpha * after / (1 - alpha) * (after > 1e-4)).take_along_dim(order.argsort(1), 1)
    alphas = weights.sum(1)[..., None]
    images = weights.mT @ colors + (1 - alphas) * backgrounds[:, None]
    info = {
        "means2d": means2d,
        "offsets": offsets,
        "radii": torch.where(seen[..., None], radii, 0).int(),
        "depths": depths,
        "conics": conics,
        "opacities": opacities,
        "pixel_counts": (weights > 0).sum(-1),
    }
    return images.unflatten(1, (height, width)), alphas.unflatten(1, (height, width)), info


def differentiate(render, scene, to=torch.float32, **options):
    """Render, back-propagate a fixed random loss, and return (outputs and gradients, info)."""
    scene = {
        name: value.to(to, copy=True) if torch.is_tensor(value) else value
        for name, value in scene.items()
    }
    leaves = {name: scene[name].requires_grad_() for name in (*PARAMETERS, "backgrounds")}
    images, alphas, info = render(**scene, **options)
    for name in {"means2d", "offsets"} & set(info):
        info[name].retain_grad()
    both = torch.cat([images, alphas], -1)
    weights = torch.randn(both.shape, generator=torch.Generator().manual_seed(1))
    (both * weights.to(both)).sum().backward()
    results = {
        "images": images,
        "alphas": alphas,
        "d_means2d": unpacked(info, info["means2d"].grad),
    }
    results |= {f"d_{name}": leaf.grad for name, leaf in leaves.items()}
    if "offsets" in info:
        results["absgrad"] = info["offsets"].grad.abs().sum(2)
    elif options.get("absgrad"):
        results["absgrad"] = unpacked(info, info["means2d"].absgrad)
    return {name: value.detach().cpu() for name, value in results.items()}, info


def unpacked(info, values):
    """Per-Gaussian values as [C, N, ...], whether or not `info` is packed."""
    if info.get("gaussian_ids") is None:
        return values
    dense = values.new_zeros(info["n_cameras"], info["n_gaussians"], *values.shape[1:])
    dense[info["camera_ids"], info["gaussian_ids"]] = values
    return dense


def relative_errors(results, expected):
    return {
        name: float((results[name] - value).norm() / value.norm())
        for name, value in expected.items()
    }
