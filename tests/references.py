"""Independent answers, from SciPy and plain torch on whole volumes."""

import numpy as np
import pandas as pd
from scipy import ndimage

CROSS = ndimage.generate_binary_structure(2, 1)[None]


def scipy_labels(mask, connectivity=26):
    structure = ndimage.generate_binary_structure(3, {6: 1, 18: 2, 26: 3}[connectivity])
    return ndimage.label(mask, structure)[0]


def opened(mask):
    return ndimage.binary_dilation(ndimage.binary_erosion(mask, CROSS, border_value=1), CROSS)


def scipy_table(labels, image):
    rows = []
    for label, box in enumerate(ndimage.find_objects(labels), start=1):
        inside = labels[box] == label
        centres = np.array([ndimage.center_of_mass(plane) for plane in inside])
        steps = np.linalg.norm(np.diff(centres, axis=0), axis=1)
        row = {"label": label, "voxels": inside.sum(), "planes": len(inside)}
        for axis, side, centre in zip("zyx", box, ndimage.center_of_mass(inside), strict=True):
            row |= {axis: side.start + centre, f"{axis}_min": side.start}
            row[f"{axis}_max"] = side.stop - 1
        values = image[box][inside].astype(float)
        row |= {
            "max_plane_area_px": inside.sum(axis=(1, 2)).max(),
            "max_drift_px": steps.max(initial=0),
            "mean_drift_px": steps.mean() if len(steps) else 0,
            "mean_intensity": values.mean(),
            "max_intensity": values.max(),
        }
        rows.append(row)
    return pd.DataFrame(rows)


def ruled_labels(mask, min_planes=5, min_voxels=100, max_drift_px=15):
    labels = scipy_labels(opened(mask))
    if not labels.any():
        return labels
    table = scipy_table(labels, mask)
    kept = (table.planes >= min_planes) & (table.voxels >= min_voxels)
    kept &= table.max_drift_px <= max_drift_px
    return np.append(0, np.cumsum(kept) * kept)[labels]


def assert_same_table(table, expected):
    assert len(table) == len(expected)
    for column in expected:
        np.testing.assert_allclose(table[column], expected[column], atol=1e-8, err_msg=column)


def random_blobs(shape, seed, sigma=1.0, share=0.3):
    """Smooth noise that is above 0 in about `share` of its voxels."""
    field = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), sigma)
    return (field - np.quantile(field, 1 - share)).astype(np.float32)
