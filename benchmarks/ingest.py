"""Times `volproc ingest` and its peers as whole processes, with sources in the page cache.

python benchmarks/ingest.py prepare FOLDER    write a simulated nerve in each format (6 GB)
python benchmarks/ingest.py peers FOLDER      256 × 2048 × 2048 TIFF planes, beside the peers
python benchmarks/ingest.py repeat FOLDER     the same, eight more times, without the peers
python benchmarks/ingest.py formats FOLDER    64 of those planes, from all that is in FOLDER/formats
"""

import argparse
import math
import os
import shutil
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import tifffile

import volproc
from volproc.grid import Box

SHAPE = (256, 2048, 2048)
SAMPLE = slice(96, 160)
PEERS = ("ome-zarr-py", "ome-zarr-py-nearest", "ngff-zarr")
INGEST = [str(Path(sys.executable).with_name("volproc")), "ingest"]
OURS = ("volproc", INGEST)


def write_planes(folder: Path) -> None:
    from volproc.simulate.nerve import simulate_nerve

    image = simulate_nerve(shape=SHAPE).image
    folder.mkdir(parents=True)
    for slab in Box.of(image.info.shape).tiles((1, 16, *SHAPE[1:])):
        for z, plane in enumerate(image.read(slab, 0)[0], slab.start[1]):
            tifffile.imwrite(folder / f"z{z:04}.tif", plane)


def write_imaris(path: Path, values: np.ndarray) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        channel = file.create_group("DataSet/ResolutionLevel 0/TimePoint 0/Channel 0")
        channel.create_dataset("Data", data=values, chunks=(16, 128, 128), compression=2)
        about = file.create_group("DataSetInfo/Image")
        about.attrs.update(zip("ZYX", map(str, values.shape), strict=True))


def write_leica(path: Path, values: np.ndarray) -> None:
    dimensions = "".join(
        f'<DimensionDescription DimID="{number}" NumberOfElements="{size}" Origin="0" '
        f'Length="{size - 1}e-6" Unit="m" BytesInc="{stride}" BitInc="0"/>'
        for number, size, stride in zip((3, 2, 1), values.shape, values.strides, strict=True)
    )
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="project"><Children>'
        '<Element Name="nerve"><Data><Image><ImageDescription><Channels><ChannelDescription '
        'DataType="0" ChannelTag="0" Resolution="16" BytesInc="0"/></Channels>'
        f"<Dimensions>{dimensions}</Dimensions></ImageDescription></Image></Data>"
        f'<Memory Size="{values.nbytes}" MemoryBlockID="M"/></Element>'
        "</Children></Element></LMSDataContainerHeader>"
    )
    with path.open("wb") as file:
        file.write(struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)))
        file.write(xml.encode("utf-16-le"))
        file.write(struct.pack("<IIBQBI", 0x70, 16, 0x2A, values.nbytes, 0x2A, 1) + b"M\0")
        file.write(values.data)


def write_zeiss(path: Path, values: np.ndarray) -> None:
    try:
        from pylibCZIrw import czi
    except ImportError:
        print("No CZI file was written: that needs Zeiss's pylibCZIrw.")
        return
    options = "zstd1:ExplicitLevel=1;PreProcess=HiLoByteUnpack"
    with czi.create_czi(str(path), compression_options=options) as file:
        for z, plane in enumerate(values):
            file.write(plane[..., np.newaxis], plane={"Z": z})


def prepare(folder: Path) -> None:
    import imagecodecs

    if not (folder / "planes").exists():
        write_planes(folder / "planes")
    values = tifffile.imread(sorted((folder / "planes").iterdir())[SAMPLE])
    out = folder / "formats"
    for name, encode in {
        "planes.png": lambda plane: imagecodecs.png_encode(plane, level=1),
        "planes-8-bit.bmp": lambda plane: imagecodecs.bmp_encode((plane >> 4).astype(np.uint8)),
    }.items():
        (out / name).mkdir(parents=True)
        for z, plane in enumerate(values):
            (out / name / f"z{z}{Path(name).suffix}").write_bytes(encode(plane))
    axes = {"metadata": {"axes": "ZYX"}}
    tifffile.imwrite(out / "imagej.tif", values, imagej=True, byteorder=">", **axes)
    tifffile.imwrite(out / "lzw-strips.tif", values, compression="lzw", **axes)
    tifffile.imwrite(
        out / "zlib-tiles.ome.tif", values, compression="zlib", tile=(256, 256), **axes
    )
    write_imaris(out / "gzip.ims", values)
    write_leica(out / "raw.lif", values)
    write_zeiss(out / "zstd.czi", values)
    np.save(out / "raw.npy", values)
    volproc.ingest(values, out / "blosc.ome.zarr")


def files_in(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def measure(command: list[str], source: Path, store: Path) -> tuple[float, float, int]:
    """Seconds until the process ends, seconds until its store is on the disk, and its bytes."""
    for file in files_in(source):
        file.read_bytes()
    os.sync()
    start = time.perf_counter()
    subprocess.run([*command, source, store], check=True, capture_output=True)
    ended = time.perf_counter()
    os.sync()
    synced = time.perf_counter()
    size = sum(file.stat().st_size for file in files_in(store))
    shutil.rmtree(store)
    return ended - start, synced - start, size


def time_planes(folder: Path, commands: list[tuple[str, list[str]]]) -> None:
    print("| program | s | s, until on disk | MB |\n|---|---|---|---|")
    for name, command in commands:
        ended, synced, size = measure(command, folder / "planes", folder / "timed.ome.zarr")
        print(f"| {name} | {ended:.2f} | {synced:.2f} | {size / 1e6:,.0f} |", flush=True)


def peers(folder: Path) -> None:
    script = str(Path(__file__).with_name("ingest_peers.py"))
    for peer in PEERS:
        time_planes(folder, [OURS, (peer, [sys.executable, script, peer])])


def repeat(folder: Path) -> None:
    time_planes(folder, [OURS] * 8)


def formats(folder: Path) -> None:
    print("| source | s | Mvox/s |\n|---|---|---|")
    for source in sorted((folder / "formats").iterdir()):
        ended, _, _ = measure(INGEST, source, folder / "timed.ome.zarr")
        voxels = math.prod(volproc.info(source)["shape"])
        print(f"| {source.name} | {ended:.2f} | {voxels / ended / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    steps = {"prepare": prepare, "peers": peers, "repeat": repeat, "formats": formats}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("step", choices=steps)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    steps[arguments.step](arguments.folder)
