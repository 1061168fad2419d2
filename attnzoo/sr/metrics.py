"""PSNR and SSIM under each paper's protocol."""

import math

import numpy as np

from attnzoo.messages import import_extra, unknown

PROTOCOLS = ("y", "rgb")
RGB_CROP = 256

_SSIM_WINDOW = 11


def check_protocol(protocol: str) -> str:
    """`protocol`, if it is one."""
    if protocol not in PROTOCOLS:
        raise ValueError(unknown("protocol", protocol, PROTOCOLS))
    return protocol


def smallest_side(protocol: str, scale: int) -> int:
    """The least that an image can measure and still be scored."""
    return _SSIM_WINDOW + (2 * scale if protocol == "y" else 0)


def score(result: np.ndarray, truth: np.ndarray, protocol: str, scale: int) -> tuple[float, float]:
    """PSNR in dB and SSIM of two 8-bit H × W × C images.

    "y" compares luma without a border of `scale` pixels; a grey image is its own luma. "rgb" compares
    all channels and pixels.
    """
    a, b = (_planes(image, protocol, scale) for image in (result, truth))
    error = float(np.mean((a - b) ** 2))
    # These settings are Wang et al.'s original SSIM.
    ssim = import_extra("skimage.metrics", "sr").structural_similarity(
        a, b, data_range=255, gaussian_weights=True, sigma=1.5, use_sample_covariance=False, channel_axis=2
    )
    return 10 * math.log10(255**2 / error) if error else math.inf, float(ssim)


def _planes(image: np.ndarray, protocol: str, scale: int) -> np.ndarray:
    planes = image.astype(np.float64)
    if protocol == "rgb":
        return planes
    if image.shape[2] == 3:  # MATLAB's rgb2ycbcr, which rounds
        planes = np.floor(16.5 + (planes * [65.481, 128.553, 24.966]).sum(2, keepdims=True) / 255)
    return planes[scale:-scale, scale:-scale]
