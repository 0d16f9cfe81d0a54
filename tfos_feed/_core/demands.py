"""Whether the options that name a column can apply to it."""

from collections.abc import Mapping
from dataclasses import dataclass

from tfos_feed._core import nest
from tfos_feed._core.messages import ColumnSpec, Name
from tfos_feed._core.nest import Path
from tfos_feed.errors import DataError


@dataclass(frozen=True)
class Content:
    arrays: bool
    vectors: bool
    text: bool


def check_demands(form: ColumnSpec, contents: Mapping[Path, Content | None]) -> list[Name]:
    """None is a column that has shown only nulls. Returns names that are not read, but have to exist."""
    unread = []
    by_name: dict[Name, dict[Path, Content | None]] = {}
    for path, content in contents.items():
        for key in nest.keys_for(path):
            by_name.setdefault(key, {})[path] = content
    typed = {demand.name: demand.name for demand in form.demands if demand.argument == "dtypes"}
    for demand in form.demands:
        named = by_name.get(demand.name, {})
        known = [each for each in named.values() if each]
        label = nest.label((demand.name,))
        if not named and form.columns is None:
            raise DataError(
                f"{demand.argument} names the column {demand.name!r}. The columns are "
                f"{[nest.dotted(path) for path in contents]}."
            )
        if not named and demand.needs in ("arrays", "vectors"):
            unread.append(demand.name)
        if not known or len(known) < len(named):
            continue
        if demand.needs == "arrays" and not any(each.arrays for each in known):
            raise DataError(f"{label} holds no arrays, so {demand.argument} cannot apply to it.")
        if demand.needs == "vectors" and not any(each.vectors for each in known):
            raise DataError(f"{label} holds no ML vectors, so dtypes cannot declare it sparse.")
        is_text = len(known) == 1 and known[0].text
        # An entry for a field overrides that for its struct.
        if demand.needs == "numbers" and is_text and nest.option_for(typed, *named) == demand.name:
            raise DataError(f"{label} holds text, so dtypes cannot make numbers of it. Convert it in Spark.")
    return unread
