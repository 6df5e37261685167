import pytest
import torch
from torch.nn.functional import conv2d

from gradsurgery_integrations.losses import photometric_loss, psnr, ssim


def images(height=37, width=45):
    generator = torch.Generator().manual_seed(0)
    render, noise, draw = torch.rand(3, height, width, 3, generator=generator)
    return render, 0.7 * render + 0.3 * noise, draw[..., 0] < 0.7


def textbook_loss(x, y, mask, ssim_weight):
    """Wang et al.'s SSIM with a full 11x11 window, left to autograd."""
    used = torch.ones(x.shape[:2], dtype=torch.bool) if mask is None else mask
    x, y = (image.permute(2, 0, 1) * used for image in (x, y))
    bell = (-(torch.arange(-5.0, 6, dtype=torch.float64) ** 2) / 4.5).exp()
    window = (bell.outer(bell) / bell.sum() ** 2)[None, None]

    def mean(image):
        return conv2d(image[:, None], window, padding=5)[:, 0]

    mx, my = mean(x), mean(y)
    variances, covariance = mean(x * x) - mx**2 + mean(y * y) - my**2, mean(x * y) - mx * my
    similarity = (
        (2 * mx * my + 1e-4)
        * (2 * covariance + 9e-4)
        / ((mx**2 + my**2 + 1e-4) * (variances + 9e-4))
    )
    return ((1 - ssim_weight) * (x - y).abs() + ssim_weight * (1 - similarity))[:, used].mean()


def value_and_gradients(loss, render, target, *options):
    pair = [image.clone().requires_grad_() for image in (render, target)]
    value = loss(*pair, *options)
    return [part.detach().cpu().double() for part in (value, *torch.autograd.grad(3 * value, pair))]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
@pytest.mark.parametrize("ssim_weight", [0, 0.2, 1])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("size", [(37, 45), (2, 3), (15, 16)])
def test_matches_the_textbook(size, masked, ssim_weight, dtype, tolerance, device):
    render, target, mask = images(*size)
    expected = value_and_gradients(
        textbook_loss, render.double(), target.double(), mask if masked else None, ssim_weight
    )
    pair = render.to(device, dtype), target.to(device, dtype)
    results = value_and_gradients(
        photometric_loss, *pair, mask.to(device) if masked else None, ssim_weight
    )
    for result, wanted in zip(results, expected, strict=True):
        assert (result - wanted).norm() <= tolerance * wanted.norm()


def test_masked_pixels_have_no_influence(device):
    render, target, mask = (part.to(device) for part in images())
    spoiled = (image.where(mask[..., None], torch.nan) for image in (render, target))
    results = value_and_gradients(photometric_loss, *spoiled, mask)
    torch.testing.assert_close(results, value_and_gradients(photometric_loss, render, target, mask))
    assert not results[1][~mask.cpu()].any()


def test_an_empty_mask_gives_zero_loss_and_gradient(device):
    render, target, mask = (part.to(device) for part in images())
    results = value_and_gradients(photometric_loss, render, target, torch.zeros_like(mask))
    assert not any(result.any() for result in results)


def test_metrics(device):
    render, target, mask = (part.to(device) for part in images())
    assert ssim(render, render).item() == pytest.approx(1, abs=1e-6)
    expected = 1 - textbook_loss(render.cpu().double(), target.cpu().double(), None, 1).item()
    assert ssim(render, target).item() == pytest.approx(expected, abs=1e-5)
    assert psnr(render, render + 0.1).item() == pytest.approx(20, abs=1e-4)
    assert psnr(
        render, render + torch.where(mask, 0.01, 0.5)[..., None], mask
    ).item() == pytest.approx(40, abs=1e-3)


def test_half_precision_and_autocast_are_computed_in_float32(device):
    render, target, _ = (part.to(device) for part in images())
    with torch.autocast(device.type, torch.bfloat16):
        loss = photometric_loss(render.bfloat16(), target)
    torch.testing.assert_close(loss, photometric_loss(render.bfloat16().float(), target))


def test_channel_first_storage_gives_the_same_loss(device):
    render, target, mask = (part.to(device) for part in images())
    strided = render.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    assert photometric_loss(strided, target, mask.T.contiguous().T) == photometric_loss(
        render, target, mask
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"render": torch.zeros(3, 37, 45)}, "H x W x 3"),
        ({"target": torch.zeros(36, 45, 3)}, "H x W x 3"),
        ({"target": torch.zeros(37, 45, 3, dtype=torch.uint8)}, "floats"),
        ({"mask": torch.ones(37, 45)}, "mask must be bool"),
        ({"mask": torch.ones(45, 37, dtype=torch.bool)}, "mask must be bool"),
        ({"ssim_weight": 1.5}, "ssim_weight"),
    ],
)
def test_bad_input_is_refused(change, message):
    arguments = dict(zip(("render", "target", "mask"), images(), strict=True))
    with pytest.raises(ValueError, match=message):
        photometric_loss(**arguments | change)


@pytest.mark.gpu
def test_cuda_never_waits_for_the_device():
    render, target, mask = (part.cuda() for part in images())
    photometric_loss(render.requires_grad_(), target, mask).backward()  # uploads the window, once
    expected, render.grad = render.grad, None
    torch.cuda.set_sync_debug_mode("error")
    try:
        photometric_loss(render, target, mask).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(render.grad, expected)
