"""HTML in which every plain string stays text."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape

_MOST_CHARACTERS = 300  # Of one name, which keeps the page's size bounded.


class Html(str):
    """Markup that `tag` made, and so will not escape again."""


def tag(name: str, /, *children: object, **attributes: object) -> Html:
    """Return an element. `class_="a"` gives `class="a"`, and `aria_label` gives `aria-label`."""
    pairs = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    if name in ("input", "meta", "link"):
        return Html(f"<{name}{pairs}>")
    return Html(f"<{name}{pairs}>{join(children)}</{name}>")


def join(parts: Iterable[object]) -> Html:
    """Return `parts` one after another, with all but `Html` escaped."""
    return Html("".join(part if isinstance(part, Html) else escape(str(part)) for part in parts))


def clipped(name: str) -> str:
    """Return a user's name, without its middle if it is absurdly long."""
    half = _MOST_CHARACTERS // 2
    return name if len(name) <= _MOST_CHARACTERS else f"{name[:half]}…{name[-half:]}"


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], class_: str) -> Html:
    """Return a table that scrolls within its own frame."""
    head = tag("thead", tag("tr", *(tag("th", header, scope="col") for header in headers)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div", tag("table", head, body, class_=class_), class_="scroll", tabindex=0)


def meter(share: float, text: str, class_: str = "") -> Html:
    """Return a number beside a bar that is filled to `share`, from 0 to 1."""
    bar = tag("i", tag("b", style=f"width:{min(max(share, 0), 1):.0%}"))
    return tag("span", bar, tag("span", text), class_=f"meter {class_}".strip())
