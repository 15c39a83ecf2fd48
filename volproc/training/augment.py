"""The paper's augmentation of standardised crops, beyond flips."""

import cv2
import numpy as np


def misjudge_intensity(rng: np.random.Generator, crop: np.ndarray, strength: float) -> np.ndarray:
    """Standardise with an error in the centre and spread, so that counts do not hinge on them."""
    gain, shift = np.exp(strength * rng.normal(0, 0.35)), strength * rng.normal(0, 0.35)
    return (crop + np.float32(shift)) * np.float32(gain)


def degrade(rng: np.random.Generator, crop: np.ndarray) -> np.ndarray:
    """Apply a bias field, blur and noise, each to half of the crops."""
    if rng.random() < 0.5:
        coarse = rng.normal(0, 0.15, (2, 2)).astype(np.float32)
        field = np.exp(cv2.resize(coarse, crop.shape[::-1], interpolation=cv2.INTER_CUBIC))
        crop = (crop + 2) * field - 2  # darkness lies about two spreads below the tissue
    if rng.random() < 0.5:
        crop = cv2.GaussianBlur(crop, (0, 0), rng.uniform(0.3, 0.9))
    if rng.random() < 0.5:
        crop = crop + rng.uniform(0, 0.25) * rng.standard_normal(crop.shape, np.float32)
    return crop


def turn(rng: np.random.Generator, *crops: np.ndarray) -> list[np.ndarray]:
    """Flip and transpose square crops, all in the same one of the eight ways."""
    down, right, swap = rng.integers(2, size=3)
    flipped = [crop[:: 1 - 2 * down, :: 1 - 2 * right] for crop in crops]
    return [crop.T if swap else crop for crop in flipped]
