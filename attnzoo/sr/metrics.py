"""PSNR and SSIM under each paper's protocol."""

import math

import numpy as np

from attnzoo.utils.messages import import_extra, unknown

PROTOCOLS = ("y", "y-rounded", "rgb")
RGB_CROP = 256

_SSIM_WINDOW = 11
# SSIM takes about 130 bytes a pixel, so an image is scored in strips.
_STRIP_PIXELS = 2**19


def check_protocol(protocol: str) -> str:
    """`protocol`, if it is one."""
    if protocol not in PROTOCOLS:
        raise ValueError(unknown("protocol", protocol, PROTOCOLS))
    return protocol


def smallest_side(protocol: str, scale: int) -> int:
    """The least that an image can measure and still be scored."""
    return _SSIM_WINDOW + (0 if protocol == "rgb" else 2 * scale)


def is_blank(truth: np.ndarray, protocol: str, scale: int) -> bool:
    """Whether all that is scored of an image has one colour."""
    scored = _scored(truth, protocol, scale)
    return all((row == scored[0, 0]).all() for row in scored)


def score(result: np.ndarray, truth: np.ndarray, protocol: str, scale: int) -> tuple[float, float]:
    """PSNR in dB and SSIM of two H × W × C images of one depth, against that depth's peak."""
    peak, halo = int(np.iinfo(truth.dtype).max), _SSIM_WINDOW - 1
    result, truth = (_scored(image, protocol, scale) for image in (result, truth))
    height, rows = len(truth), max(4 * halo, _STRIP_PIXELS // truth.shape[1])
    error = ssim = 0.0
    for top in range(0, height - halo, rows):
        a, b = (_planes(image[top : top + rows + halo], protocol, peak) for image in (result, truth))
        error += float(np.square(a - b)[halo if top else 0 :].mean((1, 2)).sum()) / height
        # These settings are Wang et al.'s original SSIM, which takes only the windows that lie wholly inside.
        strip = import_extra("skimage.metrics", "sr").structural_similarity(
            a, b, data_range=peak, gaussian_weights=True, sigma=1.5, use_sample_covariance=False, channel_axis=2
        )
        ssim += float(strip) * (len(a) - halo) / (height - halo)
    return 10 * math.log10(peak**2 / error) if error else math.inf, ssim


def _scored(image: np.ndarray, protocol: str, scale: int) -> np.ndarray:
    return image if protocol == "rgb" else image[scale:-scale, scale:-scale]


def _planes(image: np.ndarray, protocol: str, peak: int) -> np.ndarray:
    planes = image.astype(np.float64)
    if protocol == "rgb" or (protocol == "y-rounded" and image.shape[2] == 1):
        return planes
    # MATLAB's rgb2ycbcr, which rounds only if it is given integers.
    luma = (planes * [65.481, 128.553, 24.966]).sum(2, keepdims=True) / 255
    black = 16 * peak / 255
    return np.floor(black + 0.5 + luma) if protocol == "y-rounded" else black + luma
