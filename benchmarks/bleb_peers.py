"""The main job, or labelling alone, done with a peer: python bleb_peers.py PEER JOB.json.

Each peer is set up as a capable user would: a channels-last network, cache-sized tiles, empty tiles
skipped, and one thread for each core. It is handed the volume's intensity statistics, applies no
rules, and writes no tables or pyramid. Without a model in the job, it labels a mask.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import zarr

HALO_PX, SLAB_PLANES = 24, 16
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


class Network:
    def __init__(self, job: dict) -> None:
        import torch

        from volproc.models.blebnet import BlebModel
        from volproc.models.file import load_model
        from volproc.models.weights import build_network

        torch.set_num_threads(1)
        model = load_model(job["model"])
        self.torch, self.job, self.threshold = torch, job, model.card.threshold
        self.module = build_network(model, BlebModel).network.to(memory_format=torch.channels_last)

    def probabilities(self, tile):
        """For a (1, 1, y, x) tensor of raw intensities."""
        torch = self.torch
        with torch.inference_mode():
            if torch.nn.functional.avg_pool2d(tile, 8).max() < self.job["empty_level"]:
                return torch.zeros_like(tile)
            tile = (tile - self.job["centre"]) / self.job["spread"]
            logits = self.module(tile.contiguous(memory_format=torch.channels_last))
            return (logits[:, 1:] - logits[:, :1]).sigmoid()

    def mask(self, block: np.ndarray) -> np.ndarray:
        """For a block that comes with its halo, which is left empty."""
        mask = np.zeros(block.shape, bool)
        side = self.job["tile_px"] + 2 * HALO_PX
        starts = [range(0, size - 2 * HALO_PX, self.job["tile_px"]) for size in block.shape[1:]]
        inner = slice(HALO_PX, -HALO_PX)
        for z in range(len(block)):
            for y in starts[0]:
                for x in starts[1]:
                    where = np.s_[z, y : y + side, x : x + side]
                    tile = self.torch.from_numpy(block[where].astype(np.float32))[None, None]
                    found = self.probabilities(tile)[0, 0].numpy() > self.threshold
                    mask[where][inner, inner] = found[inner, inner]
        return mask


def monai(job: dict) -> None:
    import cc3d
    import torch
    from monai.inferers import SliceInferer

    network, image = Network(job), zarr.open_array(job["array"], mode="r")
    mask = np.empty(image.shape, bool)
    side = job["tile_px"] + 2 * HALO_PX

    def slab(z: int) -> None:
        inferer = SliceInferer(roi_size=(side, side), sw_batch_size=1, overlap=2 * HALO_PX / side)
        for index, plane in enumerate(image[z : z + SLAB_PLANES]):
            inferer.roi_size = (side, side)
            volume = torch.from_numpy(plane.astype(np.float32))[None, None, None]
            with torch.inference_mode():
                found = inferer(volume, network.probabilities)
            mask[z + index] = found[0, 0, 0].numpy() > network.threshold

    with ThreadPoolExecutor(CORES) as pool:
        list(pool.map(slab, range(0, len(mask), SLAB_PLANES)))
    labels = cc3d.connected_components(mask, connectivity=26)
    zarr.create_array(job["output"], data=labels, chunks=(SLAB_PLANES, 512, 512))


def patchworks(job: dict) -> None:
    import cc3d
    import dask.array
    from patchworks import tile_process

    network = Network(job) if job.get("model") else None

    def segment(block: np.ndarray) -> np.ndarray:
        mask = block > 0
        if network:
            # It gives no halo at the volume's border, and shapes must suit the network.
            widths = [(0, 0), *((HALO_PX, HALO_PX + -size % 8) for size in block.shape[1:])]
            mask = network.mask(np.pad(block, widths, "reflect"))
            mask = mask[:, HALO_PX:, HALO_PX:][:, : block.shape[1], : block.shape[2]]
        return cc3d.connected_components(np.ascontiguousarray(mask), out_dtype=np.uint32).view("i4")

    image = dask.array.from_zarr(job["array"])
    # Whole planes need no overlap between its tiles.
    tile_process(
        image,
        segment,
        tile_shape=(SLAB_PLANES, *image.shape[1:]),
        overlap=0,
        max_workers=CORES,
        write_to=job["output"],
        progress=False,
    )


def dask_image(job: dict) -> None:
    import dask.array
    from dask_image.ndmeasure import label

    image = dask.array.from_zarr(job["array"], chunks=(4 * SLAB_PLANES, 1024, 1024))
    mask = image > 0
    if job.get("model"):
        halo = (0, HALO_PX, HALO_PX)
        mask = image.map_overlap(Network(job).mask, halo, "reflect", meta=np.empty((0,) * 3, bool))
    # 6-connected, its default: it is far slower still with 26.
    label(mask)[0].to_zarr(job["output"])


PEERS = {"MONAI": monai, "patchworks": patchworks, "dask-image": dask_image}

if __name__ == "__main__":
    PEERS[sys.argv[1]](json.loads(Path(sys.argv[2]).read_text()))
