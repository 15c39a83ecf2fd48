"""What the shortcuts cost: default against --exact, on volumes that are hard for the screen.

python benchmarks/accuracy.py [--axons FOLDER] [--model TRAINED.safetensors]
"""

import argparse

import numpy as np
from harness import print_table

import volproc
from volproc.kernels.matching import score_labels
from volproc.simulate.nerve import simulate_nerve

SHAPE = (48, 768, 1024)
CASES = {
    "nerve": {"seed": 7001, "blebs_per_mvox": 15, "fill": 0.5},
    "dim blebs": {"seed": 7002, "blebs_per_mvox": 15, "fill": 0.5, "bleb_contrast": (0.6, 1.2)},
    "crowded blebs": {"seed": 7003, "blebs_per_mvox": 40, "fill": 0.5},
}


def compare(case: str, source: object, model: str) -> dict:
    default = volproc.run("blebs", source, model=model)
    exact = volproc.run("blebs", default.image, model=model, exact=True, name="exact")
    score = score_labels(np.asarray(default.labels), np.asarray(exact.labels))
    return {
        "volume": case,
        "default": default.count,
        "--exact": exact.count,
        "F1": score.f1,
        "voxel Jaccard": score.jaccard,
        "screened out": f"{default.summary['screened_share']:.1%}",
        "cut-off": default.summary["shortcuts"].get("scout_cutoff"),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--axons", help="a folder of real planes")
    parser.add_argument("--model", help="a model from `volproc train blebs`")
    args = parser.parse_args()
    nerves = {case: simulate_nerve(shape=SHAPE, **given).image for case, given in CASES.items()}
    rows = [compare(case, image, "starter") for case, image in nerves.items()]
    if args.model:
        rows.append(compare("nerve, a trained model", nerves["nerve"], args.model))
    if args.axons:
        rows.append(compare("real axons", volproc.open(args.axons).image, "starter"))
    print_table(rows)
