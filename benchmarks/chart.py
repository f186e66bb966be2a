"""A bar chart as SVG. It has its own background, so it reads the same on light and dark pages."""

from collections.abc import Mapping
from html import escape

WIDTH = 560
LEFT = 110
LONGEST = 380
TOP = 46
ROW = 30


def bar_chart(title: str, values: Mapping[str, float], *, highlight: str) -> str:
    """Draw a bar for each of *values*, shortest first, with the one named *highlight* in blue."""
    height, scale = TOP + ROW * len(values) + 8, LONGEST / max(values.values())
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" role="img" '
        f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="14" fill="#1f2328">',
        f"<title>{escape(title)}</title>",
        f'<rect width="{WIDTH}" height="{height}" rx="8" fill="#f6f8fa"/>',
        f'<text x="16" y="28" font-weight="bold">{escape(title)}</text>',
    ]
    for row, (name, value) in enumerate(sorted(values.items(), key=lambda item: item[1])):
        y, length = TOP + ROW * row, value * scale
        colour = "#0969da" if name == highlight else "#8c959f"
        lines += [
            f'<text x="{LEFT - 10}" y="{y + 15}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{length:.1f}" height="20" rx="2" fill="{colour}"/>',
            f'<text x="{LEFT + length + 8:.1f}" y="{y + 15}">{value:,.0f}</text>',
        ]
    return "\n".join([*lines, "</svg>\n"])
