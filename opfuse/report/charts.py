"""A profile as bars, coloured by status."""

from collections.abc import Mapping
from html import escape

from opfuse.errors import counted
from opfuse.report.markup import details, sentence, tag
from opfuse.report.shares import STATUSES, VISIBLE, Block, Shares, milliseconds


def _swatch(status: str, style: str = "") -> str:
    return f'<i class="is-{status.replace(" ", "-")}" title="{status}" style="{style}"></i>'


def _bar(parts: Mapping[str, float], full: float, style_class: str = "bar") -> str:
    pieces = (_swatch(each, f"width:{parts[each] / full:.2%}") for each in STATUSES if parts.get(each))
    return f'<div class="{style_class}">{"".join(pieces)}</div>'


def _row(shares: Shares, name: str, aside: str, parts: Mapping[str, float], why: str = "") -> str:
    seconds = sum(parts.values())
    longest = max(shares.blocks[0].seconds, *(each.seconds for each in shares.main_operators()))
    return (
        f'<div class="row"><span>{escape(name)} {tag("small", aside)}</span>{_bar(parts, longest)}'
        + tag("span", f"{shares.share(seconds):.1%}", "number")
        + tag("small", f"{milliseconds(seconds)} ms", "number")
        + (tag("small", why, "why") if why else "")
        + "</div>"
    )


def _block(shares: Shares, block: Block) -> str:
    why = sentence(block.why) + (f". To fuse: {block.hint}" if block.hint else "")
    return _row(
        shares, sentence(block.kind), f"{block.status}, {block.extent}", {block.status: block.seconds}, why
    )


def render(shares: Shares) -> str:
    if not shares.node_seconds:
        return tag("p", "No node takes any time.")
    legend = "".join(
        f"<span>{_swatch(status)}{sentence(status)} {tag('b', f'{shares.share(seconds):.1%}')}</span>"
        for status, seconds in shares.by_status.items()
    )
    large = [each for each in shares.blocks if shares.share(each.seconds) >= VISIBLE]
    small = shares.blocks[len(large) :]
    rest = f"{shares.share(sum(each.seconds for each in small)):.1%} together"
    folded = details(
        counted(len(small), "smaller block"), rest, "".join(_block(shares, each) for each in small)
    )
    return (
        _bar(shares.by_status, shares.node_seconds, "bar whole")
        + f'<div class="legend">{legend}</div>'
        + tag("h3", "By block")
        + "".join(_block(shares, each) for each in large)
        + (folded if small else "")
        + tag("h3", "By operator, as ONNX Runtime runs the model")
        + "".join(
            _row(shares, each.operator, counted(each.nodes, "node"), each.by_status)
            for each in shares.main_operators()
        )
        + f"<p>{tag('small', shares.method())}</p>"
    )
