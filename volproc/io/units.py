"""Lengths in micrometres and times in seconds, from the units that files state."""

import math

_MICROMETRES = {
    **dict.fromkeys(["å", "angstrom"], 1e-4),
    **dict.fromkeys(["pm", "picometer"], 1e-6),
    **dict.fromkeys(["nm", "nanometer"], 1e-3),
    # ImageJ writes the micro sign as an escape; case folding turns the sign itself into a mu.
    **dict.fromkeys(["um", "μm", "\\u00b5m", "\\u03bcm", "micron", "micrometer"], 1.0),
    **dict.fromkeys(["mm", "millimeter"], 1e3),
    **dict.fromkeys(["cm", "centimeter"], 1e4),
    **dict.fromkeys(["m", "meter"], 1e6),
    **dict.fromkeys(["in", "inch", "inche"], 25400.0),
}
_SECONDS = {
    **dict.fromkeys(["us", "μs", "microsecond", "microseconds"], 1e-6),
    **dict.fromkeys(["ms", "msec", "millisecond", "milliseconds"], 1e-3),
    **dict.fromkeys(["s", "sec", "second", "seconds"], 1.0),
    **dict.fromkeys(["min", "minute", "minutes"], 60.0),
    **dict.fromkeys(["h", "hr", "hour", "hours"], 3600.0),
}


def _scaled(value: str | float | None, factor: float | None) -> float | None:
    if value is None or value == "" or factor is None:
        return None
    scaled = abs(float(value)) * factor
    return scaled if 0 < scaled < math.inf else None


def to_um(step: str | float | None, unit: str | None) -> float | None:
    """The size of a step, or None if it is absent, zero or in no unit of length.

    >>> to_um(-250, "nm"), to_um(2, "Microns"), to_um(1, "pixel")
    (0.25, 2.0, None)
    """
    name = (unit or "").strip().casefold().replace("metre", "meter").removesuffix("s")
    return _scaled(step, _MICROMETRES.get(name))


def to_s(step: str | float | None, unit: str | None) -> float | None:
    """The length of a time step, or None if it is absent, zero or in no unit of time."""
    return _scaled(step, _SECONDS.get((unit or "").strip().casefold()))
