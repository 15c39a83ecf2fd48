"""The tables of a best-focus result: its neurons, stacks, sections and animals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from volproc.engine.job import Job
from volproc.engine.stage import Outcome
from volproc.io.fingerprint import checksum, digest
from volproc.io.tables import Columns, encode_table, table_files, text_column
from volproc.ops.estimates import CountedStack, Record

_TEXTS = {"source", "animal", "section", "stack", "path", "status", "problem", "note"}
_SIDES = ("top", "left", "bottom", "right")


def neuron_columns(stacks: Sequence[CountedStack], *, placed: bool) -> Columns:
    """A row for each neuron. With `placed`, each says which stack it is in."""
    neurons = [neuron for stack in stacks for neuron in stack.neurons]
    owner = np.repeat(np.arange(len(stacks)), [len(stack.neurons) for stack in stacks])
    columns: dict[str, Any] = {"label": np.arange(1, len(neurons) + 1)}
    if placed:
        for column, field in (("source", "name"), ("animal", "animal"), ("section", "section")):
            columns[column] = text_column(owner, (getattr(s.finding, field) for s in stacks))
    planes = np.array([neuron.plane for neuron in neurons], np.int64)
    columns |= {
        "plane": planes,
        "voxels": np.array([neuron.area_px for neuron in neurons], np.int64),
        "z": planes.astype(float),
        "y": np.array([neuron.y for neuron in neurons]),
        "x": np.array([neuron.x for neuron in neurons]),
    }
    pixel_um2 = np.array([stack.pixel_area_um2 for stack in stacks], float)
    if not np.isnan(pixel_um2).all():
        columns["area_um2"] = columns["voxels"] * pixel_um2[owner]
    for name in ("in_frame", "counted"):
        columns[name] = np.array([flag for stack in stacks for flag in getattr(stack, name)], bool)
    return columns


def stack_record(stack: CountedStack) -> Record:
    finding, design, ok = stack.finding, stack.design, stack.status == "ok"
    return {
        "source": finding.name,
        "animal": finding.animal,
        "section": finding.section,
        "status": stack.status,
        "found": len(stack.neurons) if ok else None,
        "counted": sum(stack.counted) if ok else None,
        **{
            name: n or None
            for name, n in zip(("planes", "height_px", "width_px"), finding.shape, strict=True)
        },
        "counted_planes": len(stack.planes) or None,
        **{f"frame_{side}": getattr(stack.frame, side, None) for side in _SIDES},
        "section_interval": design.section_interval,
        "grid_step_um": design.grid_step_um,
        "grid_step_y_um": design.grid_step_y_um or design.grid_step_um,
        "pixel_size_um": design.pixel_size_um or finding.voxel_size_um[2],
        "z_step_um": stack.z_step_um,
        "thickness_um": design.thickness_um,
        "problem": stack.problem,
        "path": finding.path,
    }


def record_columns(records: Sequence[Record]) -> Columns:
    """Turn records into columns. A number that is None becomes NaN, and a text empty."""
    columns: dict[str, Any] = {}
    for name in records[0]:
        values = [record[name] for record in records]
        if name in _TEXTS:
            columns[name] = text_column(np.arange(len(values)), (value or "" for value in values))
        else:
            columns[name] = np.array(values, float if None in values else None)
    return columns


def write_tables(job: Job, tables: dict[str, Columns], *, labelled: bool) -> None:
    """With `labelled`, the table that is named like the result describes its label image."""
    encoded = {name: encode_table(columns) for name, columns in tables.items()}
    groups = {name: job.store.table(name) for name in tables}
    files: dict[str, bytes] = {}
    for name, parquet in encoded.items():
        files |= table_files(groups[name], parquet, name if labelled and name == job.name else None)
    fingerprint = digest({name: checksum(parquet) for name, parquet in encoded.items()})
    folders = [group.location for group in groups.values()]
    job.run_here("tables", fingerprint, lambda: Outcome(files), folders)
