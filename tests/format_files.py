"""Small files in the layouts that microscopes write, and ways to read them back."""

import pickle

import numpy as np
import tifffile

from volproc.grid import BlockGrid
from volproc.io.sources import open_image, open_series


def noise(*shape, dtype="uint16", seed=0):
    return np.random.default_rng(seed).integers(0, 120, shape).astype(dtype)


def read_in_blocks(source, block=(1, 2, 7, 5), **options):
    """(c, t, z, y, x), read as a worker would: from a pickled image, in boxes that fit nothing."""
    image = pickle.loads(pickle.dumps(open_image(source, **options)))
    out = np.zeros((image.info.channels, *image.info.shape), image.info.dtype)
    for box in BlockGrid(image.info.shape, block):
        for channel, together in enumerate(image.read_channels(box)):
            out[channel][box.slices] = image.read(box, channel)
            np.testing.assert_array_equal(together, out[channel][box.slices])
    return out


def assert_reads_as(source, expected, **options):
    np.testing.assert_array_equal(read_in_blocks(source, **options).squeeze(), expected.squeeze())


def write_planes(folder, planes, names=None, **options):
    folder.mkdir(parents=True, exist_ok=True)
    for name, plane in zip(names or [f"z{i}.tif" for i in range(len(planes))], planes, strict=True):
        tifffile.imwrite(folder / name, plane, **options)
    return folder


def write_stack(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, values, **{"photometric": "minisblack", **options})
    return path


def cut(path, keep):
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * keep)])


def ome_xml(shape, files, attributes="", channels=("a", "b")):
    """OME-XML for a (c, z, y, x) uint16 image. `files` has a name for each (c, z)."""
    c, z, y, x = shape
    planes = "".join(
        f'<TiffData FirstC="{i}" FirstZ="{j}" IFD="0" PlaneCount="1">'
        f'<UUID FileName="{name}">urn:uuid:{i}-{j}</UUID></TiffData>'
        for (i, j), name in files.items()
    )
    named = "".join(f'<Channel ID="Channel:{i}" Name="{channels[i]}"/>' for i in range(c))
    return (
        '<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">'
        f'<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYZCT" Type="uint16" SizeT="1" '
        f'SizeC="{c}" SizeZ="{z}" SizeY="{y}" SizeX="{x}" {attributes}>{named}{planes}'
        "</Pixels></Image></OME>"
    )


def list_series(source):
    return [title for title, _ in open_series(source)]
