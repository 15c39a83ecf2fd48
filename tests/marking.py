"""Annotations as other programs write them, for the tests of outlines, training data and scores."""

import zipfile

import numpy as np
from roifile import ROI_TYPE, ImagejRoi

from volproc.io.annotations import load_annotated
from volproc.ops.intensity import survey_tissue


def load(data):
    return load_annotated(data, measure=lambda channel: survey_tissue(channel).intensity)


def rectangle(top, left, side, **fields):
    box = {"top": top, "left": left, "bottom": top + side, "right": left + side}
    return ImagejRoi(roitype=ROI_TYPE.RECT, **box, **fields)


def save_zip(path, rois):
    with zipfile.ZipFile(path, "w") as archive:
        for index, roi in enumerate(rois):
            archive.writestr(f"{index}.roi", roi.tobytes())
    return path


def squares(corners, side=15, shape=(64, 80)):
    labels = np.zeros(shape, np.uint8)
    for label, (top, left) in enumerate(corners, start=1):
        labels[top : top + side, left : left + side] = label
    return labels


def grainy(*shape, seed=0):
    return np.random.default_rng(seed).integers(100, 900, shape, np.uint16)
