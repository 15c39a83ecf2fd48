"""NumPy's own file format."""

from pathlib import Path

import numpy as np

from volproc.io.arrays import unnamed_axes
from volproc.io.raw import RawArray
from volproc.io.series import Series

SUFFIXES = (".npy",)


def open_series(path: Path) -> list[Series]:
    array = np.load(path, mmap_mode="r", allow_pickle=False)
    series = Series(
        name=str(path),
        axes=unnamed_axes(array.ndim),
        shape=array.shape,
        dtype=array.dtype,
        grain=(1,) * array.ndim,
        read_into=RawArray(path, array.offset, array.dtype, array.strides),
        files=(path,),
    )
    return [series]
