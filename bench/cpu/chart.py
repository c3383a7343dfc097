"""Draws CPU time per call as SVG. The scale is logarithmic, so each is a point with its range, and not a bar."""

import math
from html import escape
from statistics import median

from bench.cpu.report import Samples
from bench.cpu.rows import FEW, OTHERS, PEERS, Setup

_LEFT, _PLOT, _ROW, _TOP = 440, 400, 24, 64
_STYLE = """
text { font: 13px system-ui, sans-serif; fill: #1f2937 } .grid { stroke: #e5e7eb }
.fastest { stroke: #6b7280; stroke-dasharray: 4 }
.ours { fill: #0f766e; stroke: #0f766e } .other { fill: #6b7280; stroke: #6b7280 }
"""


def chart(samples: Samples) -> str:
    cells = (cell for cell in samples if cell.connections == FEW and cell.setup is not Setup.DIRECT)
    rows = sorted(
        ((cell, [it.microseconds_per_call for it in samples[cell]]) for cell in cells), key=lambda row: median(row[1])
    )
    least = math.floor(math.log10(min(min(values) for _, values in rows)))
    most = math.floor(math.log10(max(max(values) for _, values in rows))) + 1
    bottom = _TOP + _ROW * len(rows)

    def x(value: float) -> str:
        return f"{_LEFT + _PLOT * (math.log10(value) - least) / (most - least):.1f}"

    title = f"CPU µs per call at {FEW} connections: median and range"
    parts = [f'<title>{title}</title><style>{_STYLE}</style><rect width="100%" height="100%" fill="#fff"/>']
    parts.append(f'<text x="12" y="22" font-weight="bold">{title}</text>')
    for tick in (10**power for power in range(least, most + 1)):
        parts.append(f'<path class="grid" d="M{x(tick)} {_TOP - 10}V{bottom}"/>')
        parts.append(f'<text x="{x(tick)}" y="{bottom + 16}" text-anchor="middle">{tick:,}</text>')
    for cell, values in [row for row in rows if row[0].setup in PEERS][:1]:
        parts.append(f'<text x="12" y="42">The dashed line is {cell.setup}, the fastest peer that speaks MCP.</text>')
        parts.append(f'<path class="fastest" d="M{x(median(values))} {_TOP - 10}V{bottom}"/>')
    for number, (cell, values) in enumerate(rows):
        y, ours = _TOP + _ROW * number + 6, cell.setup not in OTHERS
        label = f"{cell.setup}: {cell.scenario.name}" if ours else cell.setup
        parts.append(f'<text x="{_LEFT - 12}" y="{y + 4}" text-anchor="end">{escape(label)}</text>')
        marks = f'<path d="M{x(min(values))} {y}H{x(max(values))}"/><circle cx="{x(median(values))}" cy="{y}" r="4"/>'
        parts.append(f'<g class="{"ours" if ours else "other"}">{marks}</g>')
        parts.append(f'<text x="{x(max(values))}" dx="9" y="{y + 4}">{median(values):,.0f}</text>')
    size = f'width="{_LEFT + _PLOT + 60}" height="{bottom + 28}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size}>', *parts, "</svg>", ""])
