"""The main job on one GPU, beside MONAI on the same card: python benchmarks/gpu.py FOLDER.

Both are whole processes, from OME-Zarr to stored labels, on 4 gigavoxels of simulated nerve.
volproc also runs on 21 gigavoxels, where starting CUDA counts for less. MONAI's labelling needs
the whole volume in memory: about 25 GB. `--device cpu --repeats 1` tries the script without a GPU.
"""

import argparse
import json
import math
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import zarr

TILE_PX, HALO_PX, SLAB_PLANES, BATCH_TILES = 512, 24, 16, 32


def monai(job: dict) -> None:
    """Half precision, channels last, large batches, and reading while the GPU computes."""
    import cc3d
    from monai.inferers import SliceInferer

    from volproc.models.blebnet import BlebModel
    from volproc.models.file import load_model
    from volproc.models.weights import build_network

    device, model = job["device"], load_model("starter")
    network = build_network(model, BlebModel).network.to(device, memory_format=torch.channels_last)
    torch.backends.cudnn.benchmark = True
    image, side = zarr.open_array(job["array"], mode="r"), TILE_PX + 2 * HALO_PX
    mask, starts = np.empty(image.shape, bool), range(0, image.shape[0], SLAB_PLANES)

    def probabilities(tiles: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, enabled=device == "cuda"):
            logits = network(tiles.contiguous(memory_format=torch.channels_last))
        return (logits[:, 1:] - logits[:, :1]).float().sigmoid()

    @torch.inference_mode()
    def slab(z: int) -> None:
        planes = torch.from_numpy(image[z : z + SLAB_PLANES]).to(device).float()
        inferer = SliceInferer(
            roi_size=(side, side), sw_batch_size=BATCH_TILES, overlap=2 * HALO_PX / side
        )
        found = inferer(((planes - job["centre"]) / job["spread"])[None, None], probabilities)
        mask[z : z + SLAB_PLANES] = (found[0, 0] > model.card.threshold).cpu().numpy()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(slab, starts))
    labels = cc3d.connected_components(mask, connectivity=26)
    zarr.create_array(job["output"], data=labels, chunks=(SLAB_PLANES, 512, 512), overwrite=True)


def compare(folder: Path, device: str, repeats: int) -> list[dict]:
    from harness import time_process
    from main_job import stored
    from scale import BLEBS, run, tiled

    import volproc

    rows, nerve = [], stored(folder, "nerve")
    store = tiled(nerve, (repeats, 1, 1))

    def note(work: str, source: Path, seconds: float, **more: object) -> None:
        gigavoxels = math.prod(volproc.open(source).shape) / 1e9
        rows.append(
            {"work": work, "Gvox": gigavoxels, "s": seconds, "Gvox/s": gigavoxels / seconds}
        )
        rows[-1] |= more

    for source in [store, tiled(nerve, (10, 2, 2))] if device == "cuda" else [store]:
        timing, summary, _ = run(source, "run", *BLEBS, "--device", device)
        note("volproc", source, timing.seconds, precision=summary["shortcuts"].get("precision"))
    job = {"array": str(store / "0"), "output": str(folder / "monai.zarr"), "device": device}
    timing = time_process(
        sys.executable, __file__, "--monai", json.dumps(job | summary["intensity"])
    )
    note("MONAI", store, timing.seconds, **{"volproc is faster by": timing.seconds / rows[0]["s"]})
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path("gpu-benchmark"))
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--repeats", type=int, default=8, help="of a nerve of 0.54 gigavoxels")
    parser.add_argument("--monai", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.monai:
        monai(args.monai)
    elif args.device == "cuda" and not torch.cuda.is_available():
        print("Skipped: there is no CUDA device.")
    else:
        from harness import print_table

        args.folder.mkdir(parents=True, exist_ok=True)
        print(torch.cuda.get_device_name() if args.device == "cuda" else "CPU")
        print_table(compare(args.folder, args.device, args.repeats))
