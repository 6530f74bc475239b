"""The pieces of an HTML page. Whatever is called text is escaped here."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib import resources


def tag(name: str, text: object, style_class: str = "") -> str:
    opening = f'{name} class="{style_class}"' if style_class else name
    return f"<{opening}>{escape(str(text))}</{name}>"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[tag("th", cell) for cell in headings], *([tag("td", cell) for cell in row] for row in rows)]
    return "<table>" + "".join(f"<tr>{''.join(line)}</tr>" for line in lines) + "</table>"


def details(text: str, aside: str, content: str) -> str:
    """Content that stays folded behind a line of text."""
    return f"<details><summary>{escape(text)} {tag('small', aside)}</summary>{content}</details>"


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def page(title: str, subtitle: str, summary: Mapping[str, Sequence[str]], chapters: Mapping[str, str]) -> str:
    """`summary` has lines of text and `chapters` has HTML. Empty ones are left out."""
    style = resources.files(__package__).joinpath("page.css").read_text()
    entries = "".join(
        f"{tag('dt', name)}<dd>{''.join(tag('p', line) for line in lines)}</dd>"
        for name, lines in summary.items()
        if lines
    )
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"{tag('title', f'{title}: {subtitle}')}<style>{style}</style>\n"
        f"<header>{tag('h1', title)}{tag('small', subtitle)}</header><dl>{entries}</dl>\n"
        + "".join(f"{tag('h2', name)}{content}\n" for name, content in chapters.items() if content)
        + "</html>\n"
    )
