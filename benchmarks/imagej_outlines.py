"""Checks that volproc and ImageJ give outlines the same pixels, in both directions.

usage: python benchmarks/imagej_outlines.py IJ_JAR FOLDER_OF_ZIPS
"""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
from roifile import ImagejRoi
from scipy import ndimage

from volproc.io.roi_writer import write_outlines
from volproc.io.rois import read_outlines

MARGIN_PX = 4000  # published outlines reach far into negative coordinates
LIST_PIXELS = """
public class ListPixels {
    public static void main(String[] paths) {
        for (String path : paths) {
            StringBuilder line = new StringBuilder();
            for (java.awt.Point p : ij.io.RoiDecoder.open(path).getContainedPoints())
                line.append(p.y + " " + p.x + " ");
            System.out.println(line);
        }
    }
}
"""


def imagej_pixels(jar: str, files: list[Path], scratch: Path) -> list[np.ndarray]:
    program = scratch / "ListPixels.java"
    program.write_text(LIST_PIXELS)
    command = ["java", "-Djava.awt.headless=true", "-cp", jar, program, *files]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    return [np.array(line.split(), int).reshape(-1, 2) for line in lines]


def unpack(zips: list[Path], scratch: Path) -> list[Path]:
    files = []
    for path in zips:
        with zipfile.ZipFile(path) as archive:
            for name in (name for name in archive.namelist() if name.endswith(".roi")):
                files.append(scratch / f"{len(files)}.roi")
                files[-1].write_bytes(archive.read(name))
    return files


def volproc_pixels(path: Path) -> np.ndarray:
    roi = ImagejRoi.frombytes(path.read_bytes())
    for side in ("top", "left", "bottom", "right"):
        setattr(roi, side, getattr(roi, side) + MARGIN_PX)
    moved = path.with_name("moved.roi")
    moved.write_bytes(roi.tobytes())
    ((box, mask),) = read_outlines(moved, (3 * MARGIN_PX,) * 2).pieces[0]
    return np.argwhere(mask) + box.start - MARGIN_PX


def main(jar: str, folder: str) -> None:
    zips = sorted(Path(folder).rglob("*.zip"))
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        print(f"{len(zips)} zips hold {sum(read_outlines(z).in_file for z in zips)} outlines")
        files = unpack(zips, scratch)
        theirs = imagej_pixels(jar, files, scratch)
        same = sum(map(np.array_equal, map(volproc_pixels, files), theirs))
        print(f"read: {same} of {len(files)} have ImageJ's pixels")

        noise = np.random.default_rng(0).random((200, 200))
        labels, count = ndimage.label(noise < 0.35, np.ones((3, 3)))  # with holes and corner joins
        write_outlines(scratch / "ours.zip", [(None, labels)])
        theirs = imagej_pixels(jar, unpack([scratch / "ours.zip"], scratch), scratch)
        ours = (np.argwhere(labels == label) for label in range(1, count + 1))
        print(f"written: ImageJ reads {sum(map(np.array_equal, ours, theirs))} of {count} exactly")


if __name__ == "__main__":
    main(*sys.argv[1:])
