"""The neurons found in each stack of a study, with their outlines, in one file.

Frames, guard planes and estimates all follow from it, so changing those repeats no inference.
"""

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np

from volproc.errors import VolprocError
from volproc.io.fingerprint import checksum
from volproc.io.image import UNKNOWN_VOXEL_SIZE, VoxelSize
from volproc.io.location import Location
from volproc.io.stacks import Site
from volproc.io.store import Store
from volproc.kernels.neurons import Neuron

_COORDINATE = np.dtype("<i4")
_CHECKSUM_BYTES = 16


class Finding(Site, frozen=True):
    """What became of one stack."""

    path: str
    fingerprint: str
    """Of its files, and of the model and settings that it was read with."""
    problem: str | None = None
    """Why it could not be read."""
    shape: tuple[int, int, int] = (0, 0, 0)
    voxel_size_um: VoxelSize = UNKNOWN_VOXEL_SIZE
    packed: Sequence[tuple[int, bytes, int, float, float]] = ()

    def neurons(self) -> list[Neuron]:
        return [
            Neuron(plane, np.frombuffer(outline, _COORDINATE).reshape(-1, 2), area_px, y, x)
            for plane, outline, area_px, y, x in self.packed
        ]


def pack_neurons(neurons: Iterable[Neuron]) -> list[tuple[int, bytes, int, float, float]]:
    return [
        (n.plane, n.outline.astype(_COORDINATE).tobytes(), n.area_px, n.y, n.x) for n in neurons
    ]


def encode_findings(findings: Iterable[Finding]) -> bytes:
    body = msgspec.msgpack.encode(list(findings))
    return checksum(body).encode() + body


def decode_findings(data: bytes | None) -> list[Finding] | None:
    """None if the file is missing or damaged."""
    body = memoryview(data or b"")[_CHECKSUM_BYTES:]
    if not data or data[:_CHECKSUM_BYTES] != checksum(body).encode():
        return None
    try:
        return msgspec.msgpack.decode(body, type=list[Finding])
    except msgspec.DecodeError:
        return None


def findings_file(store: Store, name: str) -> Location:
    return store.work(name) / "findings.msgpack"


def read_findings(store: Store, name: str) -> list[Finding]:
    """Every stack of a best-focus result. A stack's neurons are in the order of its rows."""
    findings = decode_findings(findings_file(store, name).read())
    if findings is None:
        raise VolprocError(
            f"{name!r} in {store.location} is damaged, or is not a result of best-focus. "
            "Make it with `volproc run best-focus`."
        )
    return findings
