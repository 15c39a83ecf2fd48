"""`predict`: runs a network over a volume, and stores its probabilities."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from volproc.api import verb
from volproc.api.each import for_each, members_of
from volproc.engine.compute import Compute
from volproc.engine.engine import start_engine
from volproc.engine.job import Job
from volproc.engine.progress import say
from volproc.errors import unknown
from volproc.io.fingerprint import digest
from volproc.io.image import Channel
from volproc.io.location import Place
from volproc.io.omezarr import open_zarr
from volproc.io.store import check_name
from volproc.ops.device import find_device
from volproc.ops.predict import write_prediction
from volproc.ops.result import Result, Volume
from volproc.ops.target import Reading, Target
from volproc.recipes.parts.networks import Choice, Options, Sizes, open_network


class Prediction(Volume):
    """Stored probabilities."""

    def __init__(self, result: Result) -> None:
        place = result.store.prediction(result.name).location
        super().__init__(open_zarr(place), result.store, result.keep)
        self._summary = {**result.summary, "path": str(place)}

    @property
    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        return self._summary


@verb
def predict(
    source: Any,
    output: Place | None = None,
    *,
    model: Any,
    name: str = "probabilities",
    channel: Choice | Sequence[Choice] | None = None,
    dimensions: int | None = None,
    normalise: str | Sequence[float] | Callable[[np.ndarray], np.ndarray] | None = None,
    activation: str | None = None,
    keep: int | Sequence[int] | None = None,
    tile: Sizes = None,
    halo: Sizes = None,
    overlap: Sizes = None,
    dtype: Any = "float32",
    series: int | None = None,
    axes: str | None = None,
    voxel_size_um: Sequence[float | None] | None = None,
    ngff: str = "0.5",
    **compute: Any,
) -> Any:
    """Run a network over a volume in tiles, and store its outputs as an OME-Zarr image.

    Parameters
    ----------
    model
        A `torch.nn.Module`, "package:function" that gives one, a blebs model file or "starter".
        A model file brings its own values for the options from `dimensions` to `overlap`.
    channel
        The network's inputs, by name or number. By default, all of the image's channels.
    dimensions
        2 to run a plane at a time, or 3. By default, what the network's convolutions have.
    normalise
        "none" (the default); "tissue", for the mean and spread of the volume's tissue; the numbers
        (centre, spread), once or for each channel; or a function of a float32 (channels, ...)
        tile, which may be given as "package:function".
    activation
        "none", "sigmoid" or "softmax". By default, none if the outputs stay within 0 to 1, and
        otherwise sigmoid for one output and softmax for several.
    keep
        Which outputs to store, from 0. By default, all.
    tile, halo, overlap
        In voxels, for all axes or for each: the network's input, the margin of its output that is
        thrown away, and how far tiles are blended. The halo is measured unless it is given.
    dtype
        "float32", or "uint8" for 0 to 255.
    compute
        `workers`, `scheduler`, `cluster`, `block`, `device`, `exact` and `overwrite`.

    Returns
    -------
    Prediction or Collection
        A lazy volume, which `volproc.label` takes; or one for each image of a folder tree.
    """
    how = Compute(**compute)
    stored_as = getattr(dtype, "__name__", str(dtype))
    if stored_as not in ("float32", "uint8"):
        raise unknown("dtype", stored_as, ["float32", "uint8"])
    chosen: list[Choice] = [] if channel is None else np.ravel(channel).tolist()
    options = Options(dimensions, normalise, activation, keep, tile, halo, overlap)
    reading, runner = Reading(series, axes, voxel_size_um), open_network(model, options)
    check_name(name)

    def predict_one(target: Target) -> Prediction:
        plan = runner(target.image, chosen)
        for note in plan.notes:
            say(note)
        device = find_device(engine, how.device)
        identity = {
            "recipe": "predict",
            "dtype": stored_as,
            "channels": plan.channels,
            **plan.identity,
        }

        def work(job: Job, stored: Channel, pixels: str) -> None:
            image, fingerprint = stored.image, digest(pixels, identity)
            predicted = plan.predict(image, engine.gather, device)
            write_prediction(
                job,
                predicted,
                image.grain[1],
                np.dtype(stored_as),
                fingerprint,
                gpu=device != "cpu",
            )
            job.finish(
                {
                    "outputs": predicted.info.channels,
                    "dtype": stored_as,
                    "device": device,
                    "notes": plan.notes,
                    **plan.summary,
                }
            )

        return Prediction(target.make(engine, how, name, plan.channels[0], identity, work))

    members = members_of(source, output, reading)
    with start_engine(how) as engine:
        return for_each(source, members, output, reading, ngff, predict_one)
