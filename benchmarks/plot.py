"""Horizontal bars as an SVG file, in colours that show on both light and dark pages."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from xml.sax.saxutils import escape

Bars = Mapping[str, Sequence[float]]  # each entrant's figure in every round

WIDTH, LABEL_WIDTH, LONGEST_BAR, ROW, GAP = 660, 240, 350, 22, 16
OURS, THEIRS, INK = "#2f81f7", "#adb5bd", "#757d86"


def svg(panels: Mapping[str, Bars]) -> str:
    """Each panel has a scale of its own, from zero. A bar is a median, and its line the range."""
    shapes, top = [], 0
    for title, bars in panels.items():
        shapes += _panel(title, bars, top)
        top += ROW * (1 + len(bars)) + GAP
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{top}" '
        f'viewBox="0 0 {WIDTH} {top}" font-family="system-ui, sans-serif" font-size="13" '
        f'fill="{INK}" role="img">'
    )
    return "\n".join([opening, f"<title>{escape('; '.join(panels))}</title>", *shapes, "</svg>\n"])


def _panel(title: str, bars: Bars, top: int) -> Iterator[str]:
    yield _text(0, top, title, 'font-weight="bold"')
    scale = LONGEST_BAR / max(map(max, bars.values()))
    for number, (name, values) in enumerate(bars.items(), start=1):
        y, median = top + number * ROW, statistics.median(values)
        low, high = (LABEL_WIDTH + scale * end(values) for end in (min, max))
        colour = OURS if name.partition(",")[0] == "retro" else THEIRS
        yield _text(LABEL_WIDTH - 8, y, name, 'text-anchor="end"')
        yield (
            f'<rect x="{LABEL_WIDTH}" y="{y + 4}" width="{scale * median:.1f}" '
            f'height="{ROW - 8}" rx="2" fill="{colour}"/>'
        )
        yield f'<path d="M{low:.1f} {y + ROW // 2}H{high:.1f}" stroke="{INK}" stroke-width="1.5"/>'
        yield _text(high + 6, y, f"{median:,.0f}")


def _text(x: float, top: int, words: str, style: str = 'text-anchor="start"') -> str:
    return f'<text x="{x:.1f}" y="{top + ROW - 6}" {style}>{escape(words)}</text>'
