"""Labels a mask or probabilities from any tool: what `volproc label` does."""

from dataclasses import asdict, dataclass, replace
from typing import Literal

from volproc.engine.job import Job
from volproc.io.fingerprint import digest
from volproc.io.image import Channel
from volproc.kernels.objects import Rules
from volproc.ops.foreground import Above, Foreground, Opened
from volproc.ops.label import label_objects
from volproc.ops.result import Result
from volproc.recipes.bleb_rules import PAPER_RULES, RuleParameters, resolve_rules
from volproc.recipes.request import Request

RESULT_NAME = "objects"


@dataclass(frozen=True)
class Parameters(RuleParameters):
    opening: bool | None = None  # type: ignore[assignment]
    """By default, only with the bleb rules."""
    threshold: float = 0.0
    connectivity: Literal[6, 18, 26] = 26
    rules: Literal["blebs"] | None = None


def run(request: Request) -> Result:
    given: Parameters = request.order.parameters
    if given.opening is None:
        given = replace(given, opening=given.rules is not None)
    rules = resolve_rules(given, request.target.image, PAPER_RULES if given.rules else Rules())
    used = {name: getattr(given, name) for name in ("threshold", "opening", "connectivity")}

    def work(job: Job, channel: Channel, fingerprint: str) -> None:
        mask: Foreground = Above(channel, given.threshold)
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
