"""`volproc info`."""

from argparse import ArgumentParser, Namespace
from typing import Any

import volproc
from volproc.cli.options import Reply, add_source_options, source_options


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a file, a folder, a store or a URL")
    add_source_options(parser, channel=False)


def execute(args: Namespace) -> Reply:
    found = volproc.info(args.source, **source_options(args))
    parts = found.get("members") or found.get("series") or []
    if "members" in found:
        lines = [f"{len(parts):,} images", *(f"{p['name']}: {_summary(p)}" for p in parts)]
    elif parts:
        lines = [f"{len(parts):,} series. Choose one with --series."]
        lines += [f"{p['series']} ({p['name']}): {_summary(p)}" for p in parts]
    else:
        lines = [f"{label:<12}{text}" for label, text in _details(found).items() if text]
    text = "\n  ".join([found["source"], *lines])
    return Reply(found, text, any("error" in part for part in parts))


def _shape(image: dict[str, Any]) -> str:
    return f"{' × '.join(map(str, image['shape']))} ({image['axes']}), {image['dtype']}"


def _voxel_size(image: dict[str, Any]) -> str:
    sizes = image["voxel_size_um"]
    return ", ".join(
        f"{axis} {sizes[axis]:.6g} µm" if axis in sizes else f"{axis} unknown"
        for axis in "zyx"
        if axis.upper() in image["axes"]
    )


def _summary(image: dict[str, Any]) -> str:
    if "shape" not in image:
        return image.get("error") or ", ".join(image.get("results", ())) or "several series"
    return f"{_shape(image)}; {_voxel_size(image) if image['voxel_size_um'] else 'no voxel size'}"


def _details(found: dict[str, Any]) -> dict[str, str]:
    results = {
        "labels": ", ".join(found.get("labels", ())),
        "tables": ", ".join(found.get("tables", ())),
        "results": ", ".join(
            f"{name} ({summary['count']:,})" if "count" in summary else name
            for name, summary in found.get("results", {}).items()
        ),
    }
    if "shape" not in found:
        return results
    stored, step_s = found.get("stored_axes", found["axes"]), found["time_step_s"]
    unknown = "unknown: give it with --voxel-size Z Y X"
    return {
        "shape": f"{_shape(found)}, {found['bytes'] / 1e6:,.1f} MB",
        "stored as": stored if stored.replace("Q", "Z") != found["axes"] else "",
        "voxel size": _voxel_size(found) if found["voxel_size_um"] else unknown,
        "time step": f"{step_s:g} s" if step_s else "",
        "channels": ", ".join(f"{i} ({name})" for i, name in enumerate(found["channel_names"])),
        "files": f"{found['files']:,}" if found.get("files", 0) > 1 else "",
        "OME-Zarr": f"{found['ngff']}, {len(found['levels'])} levels" if found.get("ngff") else "",
        **results,
    }
