"""The anchor's two statistics: spectral-residual saliency (Hou and Zhang, 2007) and the foreground ratio."""

from dataclasses import dataclass

import cv2
import numpy as np

_SPECTRUM_SIZE = (64, 64)
_REGION_AREA_RANGE = (0.01, 0.5)
_AVERAGED_REGION_COUNT = 5
_FOREGROUND_SIZE = 64
_MIN_CONTRAST = 20  # CIE76 colour difference
_LAB_UNITS = np.array([100 / 255, 1, 1], np.float32)  # of OpenCV's 8-bit Lab


def resize_image(rgb: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize `rgb`, by area averaging along an axis that shrinks and bilinearly along one that grows."""
    reduced_size = (min(width, rgb.shape[1]), min(height, rgb.shape[0]))
    return cv2.resize(cv2.resize(rgb, reduced_size, interpolation=cv2.INTER_AREA), (width, height))


@dataclass(frozen=True, slots=True)
class SalientRegion:
    box: tuple[float, float, float, float]  # left, top, right, bottom, in fractions of the image
    score: float  # the mean saliency in the box


def compute_spectral_residual(rgb: np.ndarray) -> np.ndarray:
    """Return float32 [H, W] saliency in 0..1, as OpenCV contrib's StaticSaliencySpectralResidual does."""
    grey = cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)
    spectrum = np.fft.fft2(cv2.resize(grey, _SPECTRUM_SIZE, interpolation=cv2.INTER_LINEAR_EXACT))
    log_amplitude = np.log1p(np.abs(spectrum))
    residual = log_amplitude - cv2.blur(log_amplitude, (3, 3))
    response = np.abs(np.fft.ifft2(np.exp(residual + 1j * np.angle(spectrum))))
    energy = cv2.GaussianBlur(response, (5, 5), 8) ** 2
    return cv2.resize((energy / energy.max()).astype(np.float32), grey.shape[::-1])


def find_salient_regions(saliency: np.ndarray) -> list[SalientRegion]:
    """Return the blobs one standard deviation above the mean that cover 1-50% of `saliency`, by score."""
    height, width = saliency.shape
    levels = (saliency * 255).astype(np.uint8)
    mean, std = cv2.meanStdDev(levels)
    _, mask = cv2.threshold(levels, mean.item() + std.item(), 255, cv2.THRESH_BINARY)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
    mask = cv2.morphologyEx(cv2.morphologyEx(mask, cv2.MORPH_CLOSE, kernel), cv2.MORPH_OPEN, kernel)
    regions = []
    for contour in cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]:
        if _REGION_AREA_RANGE[0] <= cv2.contourArea(contour) / saliency.size <= _REGION_AREA_RANGE[1]:
            x, y, w, h = cv2.boundingRect(contour)
            box = (x / width, y / height, (x + w) / width, (y + h) / height)
            regions.append(SalientRegion(box, float(saliency[y : y + h, x : x + w].mean())))
    return sorted(regions, key=lambda region: -region.score)


def compute_average_saliency(rgb: np.ndarray) -> float:
    """Return the mean score of the five most salient regions of `rgb`, or 0 if it has none."""
    top_regions = find_salient_regions(compute_spectral_residual(rgb))[:_AVERAGED_REGION_COUNT]
    return float(np.mean([region.score for region in top_regions])) if top_regions else 0.0


def compute_foreground_ratio(rgb: np.ndarray) -> float:
    """Return the fraction of pixels whose colour differs clearly from the median colour of their row."""
    lab = cv2.cvtColor(resize_image(rgb, _FOREGROUND_SIZE, _FOREGROUND_SIZE), cv2.COLOR_RGB2Lab) * _LAB_UNITS
    background = np.sort(lab, axis=1)[:, _FOREGROUND_SIZE // 2, None]
    return float((np.linalg.norm(lab - background, axis=2) > _MIN_CONTRAST).mean())
