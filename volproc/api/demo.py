"""`demo`: the main job on a simulated nerve, scored against the known answer."""

import os
from pathlib import Path
from typing import Any

import volproc
from volproc.api import verb
from volproc.simulate.nerve import simulate_nerve

_NERVE = {"shape": (48, 512, 768), "blebs_per_mvox": 15, "density_ends": (1.7, 0.3), "seed": 2027}


@verb
def demo(folder: str | os.PathLike[str] = "volproc-demo", **compute: Any) -> dict[str, Any]:
    """Simulate a nerve in `folder`, count its blebs, profile it, and write a report.

    Gives the count, its scores, and the paths of the store and the report.
    """
    store, page = Path(folder, "nerve.ome.zarr"), Path(folder, "report.html")
    nerve = simulate_nerve(**_NERVE)
    result = volproc.run("blebs", nerve.image, store, model="starter", **compute)
    scores = volproc.evaluate(store, nerve.labels, name=result.name, settings={"planes": "all"})
    volproc.run("nerve-profile", store, **compute)
    volproc.report(store, page)
    return {
        "count": result.count,
        "true_count": scores["truth_count"],
        **{name: scores[name] for name in ("precision", "recall", "f1")},
        "store": str(store),
        "report": str(page),
    }
