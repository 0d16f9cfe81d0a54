"""The feed's errors advise the arguments of `batches`. A pipeline stage has other ways to say the same."""

import re
from typing import Literal

Caller = Literal["TFModel", "ml"]

_OPTION = re.compile(r"\b(fill_null|pad|truncate|dtypes)=(\{[^{}]*\})?")
_PHRASES = {
    ", leave it out with columns=, or use next_batch": "",
    # In a grid, resuming would give every fit the first one's weights.
    "Give resume=True to go on from them, or resume=False": "Put 'resume': False into clusterOptions",
}


def reworded(text: str, caller: Caller) -> str:
    def instead(found: re.Match[str]) -> str:
        name, value = found.groups()
        if value is None and text[found.end() : found.end() + 1].isdigit():
            return found[0]  # It quotes what was given.
        if caller == "ml":
            return f"feedOptions={{{name!r}: {value or '...'}}}"
        return f"set{name.title().replace('_', '')}({value or '...'})"

    for phrase, other in _PHRASES.items():
        text = text.replace(phrase, other)
    return _OPTION.sub(instead, text)
