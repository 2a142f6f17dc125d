"""Draws the figures as an SVG: a panel of bars for each workload."""

from html import escape
from itertools import groupby

from trireme.cli.bench.run import Figures
from trireme.cli.bench.workloads import WORKLOADS

# In pixels.
_LABEL_WIDTH = 200
_BAR_WIDTH = 380
_ROW_HEIGHT = 22
_TITLE_LETTER_WIDTH = 9


def plot(title: str, figures: list[Figures]) -> str:
    parts = [f'<text x="8" y="20" font-size="15" font-weight="bold">{escape(title)}</text>']
    y = 30
    for name, group in groupby(figures, lambda row: row.workload):
        rows = list(group)
        workload = WORKLOADS[name]
        prefill_only = workload.new_tokens == 1
        values = [row.first_token_ms if prefill_only else row.tokens_per_second for row in rows]
        unit = "milliseconds, less is better" if prefill_only else "tokens a second"
        y += _ROW_HEIGHT + 6
        parts.append(f'<text x="8" y="{y}" font-weight="bold">{name} {workload.purpose}: {unit}</text>')
        for row, value in zip(rows, values, strict=True):
            y += _ROW_HEIGHT
            width = _BAR_WIDTH * value / max(values)
            colour = "#1f6feb" if row.target.startswith("trireme") else "#8c959f"
            parts += [
                f'<text x="{_LABEL_WIDTH - 8}" y="{y}" text-anchor="end">{escape(row.target)}</text>',
                f'<rect x="{_LABEL_WIDTH}" y="{y - 13}" width="{width:.1f}" height="17" fill="{colour}"/>',
                f'<text x="{_LABEL_WIDTH + width + 6:.1f}" y="{y}">{value:.0f}</text>',
            ]
    whole_width = max(_LABEL_WIDTH + _BAR_WIDTH + 60, _TITLE_LETTER_WIDTH * len(title))
    size = f'width="{whole_width}" height="{y + 16}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([start, f'<rect {size} fill="white"/>', *parts, "</svg>\n"])
