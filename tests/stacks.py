"""Stacks of flat dark discs, and a best-focus model whose weights are set to find them."""

import cv2
import numpy as np
import tifffile
import torch

from volproc.models.file import Model, ModelCard
from volproc.models.mimo import MimoUNet
from volproc.models.weights import weights_of

RADIUS_PX = 5


def disc_model(path, grey_weights=(0.2, 0.4, 0.4), binning=1):
    """Each plane passes through the top skip to its own class, which wins where it is dark."""
    architecture = {"planes_in": 5, "planes_out": 6, "head": "softmax", "width": 5, "depth": 1}
    network, same = MimoUNet(**architecture), torch.eye(5)
    with torch.no_grad():
        for weight in network.parameters():
            weight.zero_()
        network.down[0][0].weight[:, :, 1, 1] = -same
        network.down[0][2].weight[:, :, 1, 1] = same
        network.merge[0][0].weight[:, 5:, 1, 1] = same
        network.merge[0][2].weight[:, :, 1, 1] = same
        network.logits.weight[:5, :, 0, 0] = 20 * same
        network.logits.bias[5] = 10
    card = ModelCard(
        "best-focus",
        architecture,
        threshold=0.3,
        preprocessing={"grey_weights": grey_weights, "binning": binning},
        postprocessing={"min_area_px": 30, "min_edge_area_px": 15},
    )
    Model(card, weights_of(network)).save(path)
    return path


def disc_labels(discs, shape=(5, 64, 64)):
    """`discs` are (z, y, x)."""
    labels = np.zeros(shape, np.uint8)
    for label, (z, y, x) in enumerate(discs, 1):
        cv2.circle(labels[z], (x, y), RADIUS_PX, label, cv2.FILLED)
    return labels


def disc_pixels(discs, shape=(5, 64, 64)):
    return np.where(disc_labels(discs, shape)[..., None], [80, 60, 40], 200).astype(np.uint8)


def write_stack(path, discs, shape=(5, 64, 64), truth=False):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, disc_pixels(discs, shape), photometric="rgb")
    if truth:
        labels = disc_labels(discs, shape)
        tifffile.imwrite(path.with_stem(f"{path.stem}_truth"), labels, photometric="minisblack")
    return path


def write_planes(folder, discs):
    """As the MIMO authors' microscope does: a BMP for each stage position."""
    folder.mkdir(parents=True)
    names = ["Z-004.07.bmp", "Z-002.07.bmp", "Z-000.07.bmp", "Z001.93.bmp", "Z003.93.bmp"]
    for name, plane in zip(names, disc_pixels(discs), strict=True):
        cv2.imwrite(str(folder / name), plane[..., ::-1])
    return [folder / name for name in names]
