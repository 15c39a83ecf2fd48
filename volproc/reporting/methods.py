"""How a result was made: a paragraph for a manuscript, the provenance, and each stage's time."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

import pandas as pd

from volproc.io.store import IMAGE_JOB
from volproc.ops.result import Result
from volproc.reporting import charts
from volproc.reporting.page import Data, Facts, Group, Part, Text, number

STARTER_WARNING = (
    "The starter weights were used. They have seen only simulations, never a real bleb. Check "
    "the pictures, and train on your own outlines before you publish these counts."
)


def uses_starter(result: Result) -> bool:
    return bool(result.summary.get("starter"))


def methods_parts(result: Result, *, brief: bool) -> list[Part]:
    methods = Group("Methods", [Text(methods_text(result), "quote")])
    if brief:
        return [methods]
    return [methods, Group("Provenance", [Facts(_provenance(result)), _timing(result)], "aside")]


def methods_text(result: Result) -> str:
    record = result.record
    identity = record["identity"]
    sentences = [f"Images were analysed with volproc {record['versions']['volproc']}."]
    size_um = identity.get("voxel_size_um") or [None]
    if all(size_um):
        sentences.append("Voxels measured {:g} × {:g} × {:g} µm (z, y, x).".format(*size_um))
    sentences += _STEPS.get(identity["recipe"], _other)(result, identity["parameters"])
    if identity.get("regions"):
        sentences.append(
            "The analysis was limited to a region that was given as a mask or outline."
        )
    return " ".join(sentences)


def _model(result: Result, network: str, threshold: float) -> list[str]:
    record = result.record
    card = record["provenance"]["model"]["card"]
    sentences = [
        f"{network} (model {record['identity']['model'][:12]}), at a probability of {threshold:g}."
    ]
    if card["starter"]:
        sentences.append("The model was volproc's starter, trained on simulated images alone.")
    return sentences


def _rules(used: dict[str, Any]) -> list[str]:
    opening = (
        "Each plane of the mask was opened with a 3 × 3 cross, and o" if used["opening"] else "O"
    )
    sentences = [
        f"{opening}bjects were labelled in 3D with {used.get('connectivity', 26)}-connectivity."
    ]
    rules = []
    if used["min_planes"] > 1:
        rules.append(f"spanned at least {used['min_planes']} planes")
    if used["min_voxels"] > 1:
        rules.append(f"had at least {used['min_voxels']} voxels")
    if used["max_drift_px"] is not None:
        step = "on average" if used["drift"] == "mean" else "at every step"
        rules.append(
            f"had a centroid that moved at most {used['max_drift_px']:g} px from one plane to "
            f"the next, {step}"
        )
    if rules:
        listed = " and ".join(filter(None, [", ".join(rules[:-1]), rules[-1]]))
        sentences.append(f"An object was counted if it {listed}.")
    return sentences


def _blebs(result: Result, used: dict[str, Any]) -> list[str]:
    network = "Axonal swellings were segmented plane by plane with BlebNet (Drake et al. 2022)"
    sentences = _model(result, network, used["threshold"])
    if result.summary.get("resampled"):
        sentences.append("Planes were resampled to the pixel size that the model was trained at.")
    if share := result.summary.get("screened_share"):
        sentences.append(f"The full network was not run on {share:.0%} of the voxels.")
    return sentences + _rules(used)


def _objects(result: Result, used: dict[str, Any]) -> list[str]:
    return [f"Voxels above {used['threshold']:g} were taken as foreground.", *_rules(used)]


def _cells(result: Result, used: dict[str, Any]) -> list[str]:
    network = "Cells were segmented in every frame with a MIMO U-Net (Dave et al.)"
    split = used.get("split_area_px")
    return [
        *_model(result, network, used["threshold"]),
        f"Windows of frames were taken at a stride of {used['stride']}.",
        f"Blobs under {used['min_area_px']} px were dropped, holes were filled, and touching cells "
        "were separated" + (f", by a watershed for blobs over {split} px." if split else "."),
    ]


def _neurons(result: Result, used: dict[str, Any]) -> list[str]:
    network = "Neurons were segmented in their planes of best focus with a MIMO U-Net (Dave et al.)"
    counting = result.record["provenance"].get("counting") or used
    side_px = counting["frame_px"]
    sentences = [
        *_model(result, network, used["threshold"]),
        f"Blobs under {used['min_area_px']} px ({used['min_edge_area_px']} px at the image's edge) "
        "were dropped, and those that overlapped in consecutive planes were merged.",
        "Neurons were counted with a centred unbiased counting frame "
        + (f"of {side_px} px a side" if side_px else "of a quarter of the image's area")
        + f", with {counting['guard_planes']} guard plane(s) at each end of a stack.",
    ]
    if any(animal["estimate"] is not None for animal in result.summary.get("animals", ())):
        sentences.append(
            "Totals were estimated by the optical fractionator, with Gundersen's coefficient of "
            f"error (m = {counting['smoothness']})."
        )
    return sentences


def _profile(result: Result, used: dict[str, Any]) -> list[str]:
    summary = result.summary
    edge = "at half the brightness of its rim"
    if used["tissue_threshold"] is not None:
        edge = f"at an intensity of {used['tissue_threshold']:g}"
    line = "points that were given" if used["points"] else "the centroids of its cross-sections"
    grid = " × ".join(map(number, summary["grid_um"]))
    sentences = [
        f"The nerve's surface was placed {edge}, on a grid of {grid} µm.",
        f"Its centre line was a smooth curve through {line}.",
        f"Tissue was divided into bins of {used['bin_um']:g} µm by distance from the head along "
        "that line.",
        "Intensities are raw values less the background, with no normalisation.",
    ]
    if summary["objects"]:
        sentences.append(
            "Each object was placed by its centroid, and densities are per volume of the tissue "
            "in which objects were counted."
        )
    return sentences


def _other(result: Result, used: dict[str, Any]) -> list[str]:
    return [f"Objects were found by the recipe {result.record['identity']['recipe']}."]


_STEPS = {
    "blebs": _blebs,
    "objects": _objects,
    "timelapse": _cells,
    "best-focus": _neurons,
    "nerve-profile": _profile,
}


def has_report(result: Result) -> bool:
    return result.record["labels"] or result.record["identity"].get("recipe") in _STEPS


def _provenance(result: Result) -> dict[str, str]:
    record = result.record
    identity, provenance = record["identity"], record["provenance"]
    facts = {"Store": str(result.store.location), "Source": provenance["source"]}
    if model := provenance.get("model"):
        facts["Model"] = f"{model['name']} (SHA-256 {identity['model']})"
        scores = model["card"]["scores"]
        if plain := {k: v for k, v in scores.items() if isinstance(v, int | float | str)}:
            facts["Its validation"] = ", ".join(f"{k} {number(v)}" for k, v in plain.items())
    used = {name: value for name, value in identity["parameters"].items() if value is not None}
    return facts | {
        "Parameters": ", ".join(f"{name} = {value}" for name, value in used.items()),
        "Finished": record["finished"],
        "Software": ", ".join(f"{name} {version}" for name, version in record["versions"].items()),
    }


def _timing(result: Result) -> Part:
    seconds: Counter[str] = Counter()
    if ingest := (result.store.record(IMAGE_JOB) or {}).get("stage_seconds"):
        seconds["ingest"] = sum(ingest.values())
    for stage, spent in result.record["stage_seconds"].items():
        seconds[re.sub(r"-\d+$", "", stage)] += spent  # a pyramid's levels count as one stage
    frame = pd.DataFrame({"stage": seconds.keys(), "seconds": seconds.values()})
    return charts.bars("Time per stage", Data("stage_times", frame), "Seconds")
