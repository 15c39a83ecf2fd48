"""Applies a verb to one image, or to each image of a collection."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from volproc.engine.progress import say
from volproc.errors import VolprocError
from volproc.io.collection import Member, find_members
from volproc.io.location import Location, Place
from volproc.ops.target import Reading, Target

if TYPE_CHECKING:
    import pandas as pd

Made = TypeVar("Made")


@dataclass
class Collection(Generic[Made]):
    """What was made of each image of a folder tree, and why some failed."""

    results: dict[str, Made] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)

    @property
    def summary(self) -> dict[str, Any]:
        """What `--json` prints."""
        summaries = {name: made.summary for name, made in self.results.items()}  # type: ignore[attr-defined]
        counts = [summary["count"] for summary in summaries.values() if "count" in summary]
        total = {"count": sum(counts)} if counts else {}
        return {**total, "sources": summaries, "failed": self.failures}

    def _repr_html_(self) -> str:
        from volproc.ops.notebook import facts_html

        counts = {name: one.get("count", "done") for name, one in self.summary["sources"].items()}
        return facts_html("Collection", counts | self.failures)

    @property
    def count(self) -> int:
        return self.summary.get("count", 0)

    @property
    def table(self) -> pd.DataFrame:
        """The tables of all the results, with a `source` column."""
        import pandas as pd

        if not self.results:
            raise VolprocError("Every image of the collection failed, so there is no table.")
        tables = {name: made.table for name, made in self.results.items()}  # type: ignore[attr-defined]
        return pd.concat(tables, names=["source", None]).reset_index(0).reset_index(drop=True)


def members_of(
    source: Any, output: Place | None, reading: Reading, *, split_series: bool = True
) -> list[Member] | None:
    """None if `source` is one image. Splitting files into their series opens each of them."""
    outputs = [] if output is None else [output]
    return find_members(
        source, exclude=outputs, split_series=split_series and reading.series is None
    )


def member_target(member: Member, output: Place | None, reading: Reading, ngff: str) -> Target:
    """Each member of a collection gets the store OUTPUT/its/name.ome.zarr."""
    store = None if output is None else Location.of(output) / f"{member.name}.ome.zarr"
    return Target.open(member.source, store, reading, ngff)


def for_each(
    source: Any,
    members: list[Member] | None,
    output: Place | None,
    reading: Reading,
    ngff: str,
    make: Callable[[Target], Made],
) -> Made | Collection[Made]:
    if members is None:
        return make(Target.open(source, output, reading, ngff))
    if output is None and not all(isinstance(member.source, Location) for member in members):
        raise VolprocError(f"{source} holds {len(members)} images. Give a folder for them with -o.")
    collection: Collection[Made] = Collection()
    for number, member in enumerate(members, start=1):
        say(f"{member.name} ({number} of {len(members)})")
        try:
            collection.results[member.name] = make(member_target(member, output, reading, ngff))
        except (VolprocError, OSError) as error:
            collection.failures[member.name] = str(error)
    return collection
