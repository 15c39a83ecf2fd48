"""Convert a folder of TIFF planes with a peer: python ingest_peers.py PEER FOLDER STORE.

Each reads slabs of planes on every core, and averages the same levels as volproc does, by its
fastest method. "nearest" only picks voxels, which is less work. Compression is the peer's default.
"""

import sys
from functools import partial
from pathlib import Path

import dask
import dask.array
import tifffile

CHUNK = (32, 512, 512)
FACTORS = (2, 4, 8, 16)


def lazy_planes(folder: Path) -> dask.array.Array:
    files = sorted(folder.glob("*.tif"))
    first = tifffile.imread(files[0])
    slabs = [files[start : start + CHUNK[0]] for start in range(0, len(files), CHUNK[0])]
    read = dask.delayed(tifffile.imread)
    parts = [dask.array.from_delayed(read(s), (len(s), *first.shape), first.dtype) for s in slabs]
    return dask.array.concatenate(parts).rechunk(CHUNK)


def ome_zarr_py(volume: dask.array.Array, store: str, method: str) -> None:
    from ome_zarr.scale import Methods
    from ome_zarr.writer import write_image

    factors = [dict.fromkeys("zyx", factor) for factor in FACTORS]
    write_image(volume, store, factors, method=Methods(method), axes="zyx")


def ngff_zarr(volume: dask.array.Array, store: str) -> None:
    import ngff_zarr as ngff

    image = ngff.to_ngff_image(volume, dims=("z", "y", "x"))
    method = ngff.Methods.DASK_BIN_SHRINK
    levels = ngff.to_multiscales(image, list(FACTORS), method, chunks=CHUNK, cache=False)
    ngff.to_ngff_zarr(store, levels, version="0.5")


PEERS = {
    "ome-zarr-py": partial(ome_zarr_py, method="local_mean"),
    "ome-zarr-py-nearest": partial(ome_zarr_py, method="nearest"),
    "ngff-zarr": ngff_zarr,
}

if __name__ == "__main__":
    peer, folder, store = sys.argv[1:]
    PEERS[peer](lazy_planes(Path(folder)), store)
