"""As docs/architecture.md says, a format or a recipe is one new file."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import volproc

FORMAT = """
import numpy as np
from volproc.io.raw import RawArray, c_strides
from volproc.io.series import Series

SUFFIXES = (".cube",)

def open_series(path):
    shape, dtype = (round(path.stat().st_size ** (1 / 3)),) * 3, np.dtype("u1")
    pixels = RawArray(path, 0, dtype, c_strides(shape, 1))
    return [Series(name=str(path), axes="ZYX", shape=shape, dtype=dtype, grain=(1, 1, 1),
                   read_into=pixels, files=(path,))]
"""
RECIPE = """
from dataclasses import dataclass
from volproc.io.fingerprint import digest
from volproc.ops.foreground import Above
from volproc.ops.label import label_objects

RESULT_NAME = "holes"

@dataclass(frozen=True)
class Parameters:
    level: float = 0

def run(request):
    level = request.order.parameters.level
    def work(job, channel, fingerprint):
        label_objects(job, Above(channel, level, invert=True), digest(fingerprint, level), channel)
    return request.make(work)
"""


def test_a_new_format_and_a_new_recipe_work_with_every_command(tmp_path):
    package = Path(shutil.copytree(Path(volproc.__file__).parent, tmp_path / "volproc"))
    (package / "io/formats/cube.py").write_text(FORMAT)
    (package / "recipes/dark_holes.py").write_text(RECIPE)
    cube = np.full((8, 8, 8), 9, np.uint8)
    cube[1, 1, 1] = cube[5, 5, 5:7] = 2
    cube.tofile(tmp_path / "a.cube")

    def command(text):
        arguments = [sys.executable, "-m", "volproc", *text.split(), "--json"]
        done = subprocess.run(arguments, cwd=tmp_path, stdout=subprocess.PIPE, check=True)
        return json.loads(done.stdout)

    assert command("plan dark-holes a.cube -o a.zarr")["seconds"] > 0
    assert command("run dark-holes a.cube -o a.zarr --set level=5")["count"] == 2
    command("report a.zarr -o a.html")
    assert "by the recipe dark-holes" in (tmp_path / "a.html").read_text(encoding="utf-8")
