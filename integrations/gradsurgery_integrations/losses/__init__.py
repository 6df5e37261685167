"""The 3DGS photometric loss and image metrics, on H x W x 3 tensors on any device."""

from gradsurgery_integrations.losses.photometric import photometric_loss, psnr, ssim

__all__ = ["photometric_loss", "psnr", "ssim"]
