"""Scores nerve-profile on simulated nerves whose length, volume and blebs are known.

python benchmarks/nerve_profile.py [--seed N] [--scale S]
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import volproc
from volproc.simulate.nerve import simulate_nerve

CASES = {
    "straight": {"course": "straight", "core_brightness": 0.9},
    "S-shaped": {"course": "s", "core_brightness": 0.9},
    "half circle": {"course": "half-circle", "core_brightness": 0.9},
    "oblique in z": {"course": "straight", "rise_planes": 40, "core_brightness": 0.9},
    "dark core": {"course": "curved", "core_brightness": 0.2},
    "eye masked out": {"course": "straight", "eye_radius_px": 70, "core_brightness": 0.2},
}
DENSITY_ENDS = (3.0, 0.3)


def slope_per_mm(distance_um: np.ndarray, density: np.ndarray) -> float:
    return float(np.polyfit(distance_um / 1000, density, 1)[0])


def score(name: str, seed: int, scale: int, folder: Path) -> str:
    sizes = {"margin_px": 50, "radius_px": 40, "rise_planes": 0, "eye_radius_px": 0}
    settings = sizes | CASES[name]
    settings |= {key: settings[key] * scale for key in sizes}
    planes = 100 if settings["rise_planes"] else 56
    nerve = simulate_nerve(
        shape=(planes * scale, 420 * scale, 800 * scale),
        seed=seed,
        blebs_per_mvox=60,
        bleb_diameter_px=(5, 12),
        density_ends=DENSITY_ENDS,
        **settings,
    )
    # The true blebs, in a second channel, stand in for a model's: this scores the profile alone.
    image, labels = nerve.arrays()
    store, voxel_um = folder / "nerve.ome.zarr", nerve.settings.voxel_size_um
    volproc.ingest(np.stack([image, labels > 0]), store, axes="CZYX", voxel_size_um=voxel_um)
    region = f":,:,{round(nerve.centre_line()[0, 2])}:" if settings["eye_radius_px"] else None
    volproc.label(store, channel=1, region=region)
    profile = volproc.run("nerve-profile", store, channel=0, region=region)
    found, table = profile.summary, profile.table
    along_um = nerve.blebs["along_um"][np.isfinite(nerve.blebs["along_um"])]
    edges_um = [*table["start_um"], nerve.length_um]
    area_mm2 = nerve.volume_um3 / nerve.length_um / 1e6
    planted = np.histogram(along_um, edges_um)[0] / (area_mm2 * np.diff(edges_um) / 1000)
    slopes = [slope_per_mm(table["distance_um"], d) for d in (table["density_per_mm3"], planted)]
    return (
        f"{name:16}{found['length_um'] / nerve.length_um - 1:+8.1%}"
        f"{found['volume_mm3'] * 1e9 / nerve.volume_um3 - 1:+8.1%}"
        f"{found['count']:6} of {len(along_um):<5}{slopes[0] / slopes[1] - 1:+8.1%}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=int, default=1)
    args = parser.parse_args()
    print(f"{'Errors in':16}{'length':>8}{'volume':>8}{'blebs':>11}{'gradient':>12}")
    for name in CASES:
        with tempfile.TemporaryDirectory() as folder:
            print(score(name, args.seed, args.scale, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
