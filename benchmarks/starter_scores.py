"""Scores the starter weights, through the commands that a user would type.

python benchmarks/starter_scores.py SCRATCH [--axons FOLDER] [--optic-nerve FOLDER]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import tifffile

from volproc.io.sources import read_whole
from volproc.kernels.matching import ObjectScore
from volproc.simulate import nerve_marks
from volproc.simulate.nerve import simulate_nerve

NERVE = {"shape": (48, 512, 768), "blebs_per_mvox": 25}
SETTINGS = {
    "default": {},
    "dim blebs": {"bleb_contrast": (0.6, 1.2)},
    "strong stripes and bias": {"stripes": 0.85, "bias": 1.5},
    "very noisy, 8-bit": {"rim_photons": 14, "bits": 8},
    "blurred, thick fibres": {"blur_px": 1.6, "fibre_width_px": 5.5, "fibre_contrast": 0.3},
    "black core, S-shaped, 3× decoys": {"core_brightness": 0.08, "course": "s", "decoys": 3},
}


def volproc(*arguments: object) -> dict:
    command = [sys.executable, "-m", "volproc", *map(str, arguments), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def count(folder: Path, image: np.ndarray | Path, model: object, *options: str) -> int:
    """Run the blebs recipe into FOLDER/result.ome.zarr."""
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(image, np.ndarray):
        tifffile.imwrite(folder / "image.tif", image, metadata={"axes": "ZYX"})
        image = folder / "image.tif"
    store = folder / "result.ome.zarr"
    arguments = ["-o", store, "--model", model, "--overwrite", *options]
    return volproc("run", "blebs", image, *arguments)["count"]


def score(folder: Path, truth: np.ndarray | Path, *options: object) -> ObjectScore:
    if isinstance(truth, np.ndarray):
        tifffile.imwrite(folder / "truth.tif", truth.astype(np.uint16), metadata={"axes": "ZYX"})
        truth = folder / "truth.tif"
    reply = volproc("evaluate", folder / "result.ome.zarr", truth, "--measure", "objects", *options)
    matched = reply["true_positives"]
    return ObjectScore(
        matched, matched + reply["false_positives"], matched + reply["false_negatives"]
    )


def show(name: str, found: ObjectScore) -> None:
    print(
        f"{name:36} F1 {found.f1:.3f}  precision {found.precision:.3f}  "
        f"recall {found.recall:.3f}  ({found.true} blebs)",
        flush=True,
    )


def plant_blebs(volume: np.ndarray, seed: int, count: int = 100) -> tuple[np.ndarray, np.ndarray]:
    """Add soft ellipsoids 6 to 30 px across that peak at 0.5 to 3 times the median intensity."""
    rng = np.random.default_rng(seed)
    image, labels = volume.astype(np.float32), np.zeros(volume.shape, np.uint16)
    median, centres = np.median(volume), np.empty((0, 3))
    while len(centres) < count:
        z, y, x = centre = rng.uniform(20, np.array(volume.shape) - 20)
        if (np.linalg.norm(centres - centre, axis=1) < 42).any():
            continue
        centres = np.vstack([centres, centre])
        short = 3 * 5 ** (rng.random() ** 1.6)
        radii, depth = (min(short * rng.uniform(1, 1.6), 18), short), max(short / 1.5, 4.2)
        angle, sharpness = rng.uniform(0, np.pi), rng.uniform(1, 3)
        peak, reach = median * 0.5 * 6 ** rng.random(), nerve_marks.spot_reach(sharpness)
        window, in_plane = nerve_marks.spot_distances(volume.shape[1:], (y, x), radii, angle, reach)
        for plane in range(
            max(int(z - reach * depth), 0), min(int(z + reach * depth), len(volume))
        ):
            distances = in_plane + ((plane - z) / depth) ** 2
            added = peak * nerve_marks.spot_profile(distances, sharpness)
            image[plane][window] += rng.poisson(added)
            labels[plane][window][distances <= 1] = len(centres)
    return image.clip(0, 65535).astype(np.uint16), labels


def variants(image: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """The same nerve as other microscopes, or other habits, would have stored it."""
    rng, height = np.random.default_rng(seed), image.shape[1]
    empty = image[:, :16].ravel()
    margins = rng.choice(empty, (2, len(image), int(0.7 * height), image.shape[2]))
    return {
        "rescaled by 0.0001, as float": (image * 1e-4).astype(np.float32),
        "offset by 33,000": image + np.uint16(33_000),
        "made 8-bit": np.round(image * (255 / image.max())).astype(np.uint8),
        "three times the empty margin": np.concatenate([margins[0], image, margins[1]], axis=1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--axons", type=Path, help="TRAILMAP's test volume, a folder of planes")
    parser.add_argument("--optic-nerve", type=Path, help="holds the authors' *_input.tif")
    parser.add_argument("--model", default="starter")
    parser.add_argument("--seed", type=int, default=500)
    args = parser.parse_args()

    total = ObjectScore()
    for index, (name, settings) in enumerate(SETTINGS.items()):
        image, truth = simulate_nerve(**NERVE, **settings, seed=args.seed + index).arrays()
        folder = args.scratch / f"nerve{index}"
        count(folder, image, args.model)
        show(name, found := score(folder, truth))
        total += found
    show("all simulations", total)

    crowded = {**NERVE, "blebs_per_mvox": 60, "seed": args.seed + 10}
    image = simulate_nerve(**crowded).arrays()[0]
    healthy = simulate_nerve(**{**crowded, "blebs_per_mvox": 0}).arrays()[0]
    cases = {"as simulated": image, **variants(image, args.seed), "without blebs": healthy}
    for index, (name, pixels) in enumerate(cases.items()):
        print(f"{name:36} count {count(args.scratch / f'variant{index}', pixels, args.model)}")

    if args.axons:
        volume = read_whole(args.axons).pixels[0, 0]
        print(f"{'real axons alone':36} count {count(args.scratch / 'axons', volume, args.model)}")
        for first, blebs in ((0, 100), (150, 50)):  # the planes before 150 chose the threshold
            image, truth = plant_blebs(volume[first:], args.seed + first, blebs)
            count(folder := args.scratch / f"planted{first}", image, args.model)
            show(f"planted in axons, planes {first} on", score(folder, truth))
    if args.optic_nerve:
        (plane,) = args.optic_nerve.glob("*_input.tif")
        folder, rules = args.scratch / "optic", ["--set=min_planes=1", "--set=min_voxels=10"]
        count(folder, plane, args.model, "--channel=1", *rules)
        truth = plane.with_name(plane.name.replace("_input", "_truth"))
        show("real optic-nerve plane", score(folder, truth, "--overlay", folder / "overlay.png"))


if __name__ == "__main__":
    main()
