"""An error's cure, as data. The feed, `TFModel` and `tfos_feed.ml` each have their own way to set an option."""

from dataclasses import dataclass
from typing import Literal

from tfos_feed._core import nest
from tfos_feed._core.nest import Path

Caller = Literal["feed", "TFModel", "ml"]


@dataclass(frozen=True)
class SetOption:
    """One of the feed's options, for the column at `path`."""

    name: Literal["fill_null", "pad", "truncate", "dtypes"]
    path: Path = ()
    value: str = "..."

    def worded(self, caller: Caller) -> str:
        key = self.path[0] if len(self.path) == 1 else nest.dotted(self.path)
        value = f"{{{key!r}: {self.value}}}" if self.path else self.value
        if caller == "ml":
            return f"feedOptions={{{self.name!r}: {value}}}"
        return (
            f"{self.name}={value}"
            if caller == "feed"
            else f"set{self.name.title().replace('_', '')}({value})"
        )


class Cure:
    def __init__(self, text: str, *options: SetOption, for_the_feed: str | None = None) -> None:
        """`text` has a `{}` for each option. `for_the_feed` replaces it where only the feed has further ways."""
        self._text, self._options, self._for_the_feed = text, options, for_the_feed

    def worded(self, caller: Caller) -> str:
        if caller == "feed" and self._for_the_feed:
            return self._for_the_feed
        return self._text.format(*(option.worded(caller) for option in self._options))
