"""HTML and SVG from parts. A plain string is always text, so no name from a user's data can become markup."""

import html
import re
from collections.abc import Iterable, Sequence

MAX_TEXT = 1000
# XML allows none of these, and UTF-8 can't hold the surrogates that stand for a file name's stray bytes.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\ud800-\udfff\ufffe\uffff]")


class Markup(str):
    """Text that is markup already."""


Content = str | Iterable["Content"]


def join(content: Content) -> Markup:
    if isinstance(content, Markup):
        return content
    if isinstance(content, str):
        return Markup(html.escape(_UNPRINTABLE.sub("\ufffd", shorten(content, MAX_TEXT))))
    return Markup("".join(map(join, content)))


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def _attribute(key: str, value: str | float) -> str:
    text = join(value) if isinstance(value, str) else f"{value:g}"
    return f' {key.rstrip("_").replace("_", "-")}="{text}"'


def tag(name: str, /, *content: Content, **attributes: str | float) -> Markup:
    """In an attribute's name, an underscore stands for a dash, and a final one is dropped."""
    words = "".join(_attribute(key, value) for key, value in attributes.items() if value != "")
    if name in ("img", "meta", "link"):
        return Markup(f"<{name}{words}>")
    return Markup(f"<{name}{words}>{join(content)}</{name}>")


def table(heads: Sequence[Content], rows: Iterable[Sequence[Content]], kind: str = "figures") -> Markup:
    """A table that scrolls sideways by itself where the page is too narrow. A row's first cell names it."""
    head = tag("tr", (tag("th", head, scope="col") for head in heads))
    body = (tag("tr", tag("th", name, scope="row"), (tag("td", c) for c in cells)) for name, *cells in rows)
    return tag("div", tag("table", tag("thead", head), tag("tbody", body), class_=kind), class_="scroll")


def card(title: str, *content: Content, wide: bool = False, tall: bool = False) -> Markup:
    return tag("div", tag("h3", title), *content, class_="card" + " wide" * wide + " tall" * tall)


def note(text: str) -> Markup:
    return tag("p", text, class_="note")
