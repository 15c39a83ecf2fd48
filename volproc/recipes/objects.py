"""Labels a mask or probabilities from any tool: what `volproc label` does."""

from dataclasses import asdict, dataclass, replace
from typing import Literal

from volproc.engine.job import Job
from volproc.engine.progress import say
from volproc.errors import VolprocError
from volproc.grid import Box
from volproc.io.fingerprint import digest
from volproc.io.image import Channel
from volproc.io.series import SeriesImage
from volproc.kernels.objects import Rules
from volproc.ops.foreground import Above, Foreground, Opened
from volproc.ops.label import label_objects
from volproc.ops.result import Result
from volproc.recipes.parts.bleb_rules import PAPER_RULES, RuleParameters, resolve_rules
from volproc.recipes.parts.request import Request

RESULT_NAME = "objects"
_SAMPLE_PX = 2048
_MOSTLY = 0.6


@dataclass(frozen=True)
class Parameters(RuleParameters):
    opening: bool | None = None  # type: ignore[assignment]
    """By default, only with the bleb rules."""
    threshold: float = 0.0
    connectivity: Literal[6, 18, 26] = 26
    rules: Literal["blebs"] | None = None
    invert: bool | None = None
    """Take the voxels that are not above the threshold, for a mask whose objects are 0."""


def run(request: Request) -> Result:
    given: Parameters = request.order.parameters
    if given.opening is None:
        given = replace(given, opening=given.rules is not None)
    rules = resolve_rules(given, request.target.image, PAPER_RULES if given.rules else Rules())
    if given.invert is None:
        _check_polarity(request.channel(), given.threshold)
    used = {name: getattr(given, name) for name in ("threshold", "opening", "connectivity")}
    used["invert"] = bool(given.invert)

    def work(job: Job, channel: Channel, fingerprint: str) -> None:
        mask: Foreground = Above(channel, given.threshold, bool(given.invert))
        label_objects(
            job,
            Opened(mask) if given.opening else mask,
            digest(fingerprint, used),
            channel,
            connectivity=given.connectivity,
            rules=rules,
            regions=request.regions,
        )

    return request.make(work, parameters=asdict(rules) | used)


def _check_polarity(channel: Channel, threshold: float) -> None:
    """A file with a palette may show 0 as the objects, so its values alone do not say."""
    image = channel.image
    if not isinstance(image, SeriesImage):
        return
    middle = Box.at((0, channel.shape[1] // 2, 0, 0), (1, 1, _SAMPLE_PX, _SAMPLE_PX))
    share = float((channel.read(middle.clip(channel.shape)) > threshold).mean())
    if share <= _MOSTLY:
        return
    doubt = f"{share:.0%} of the middle plane of {image.name} is above the threshold"
    if image.series.palette is not None or image.series.miniswhite:
        raise VolprocError(
            f"{doubt}, and the file has a palette, so its objects may be the pixels that are 0. "
            "If they are, add --set invert=true; if not, --set invert=false."
        )
    say(f"{doubt}. If its objects are the pixels that are 0, add --set invert=true.")
