"""A report as an SVG bar chart, a panel for each workload."""

from html import escape

from benchmarks.peers.entries import Entry, Precision, Role
from benchmarks.peers.report import Report
from benchmarks.peers.summary import WorkloadSummary

COLORS = {
    Role.OURS: {Precision.FLOAT32: "#116329", Precision.BFLOAT16: "#2da44e", Precision.INT8: "#8ddb9f"},
    Role.PEER: {Precision.FLOAT32: "#57606a", Precision.BFLOAT16: "#8c959f", Precision.INT8: "#c4cad1"},
}
LEGEND = {Role.OURS: "megaroll", Role.PEER: "others"}
PANEL_WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, HEADER_HEIGHT = 440, 150, 230, 20, 64


def svg(report: Report) -> str:
    panel_height = (len(report.entries) + 2) * ROW_HEIGHT
    width, height = 2 * PANEL_WIDTH, HEADER_HEIGHT + panel_height * ((len(report.workloads) + 1) // 2)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        ' font-family="sans-serif" font-size="12">',
        _rectangle(0, 0, width, height, "white"),
        _text(10, 20, f"Tokens a second, median. {report.title}"),
    ]
    for index, (role, precision) in enumerate(dict.fromkeys((each.role, each.precision) for each in _ordered(report))):
        left = 10 + 145 * index
        parts.append(_rectangle(left, 32, 12, 12, COLORS[role][precision]))
        parts.append(_text(left + 18, 42, f"{LEGEND[role]}, {precision}"))
    for index, summary in enumerate(report.workloads):
        x, y = index % 2 * PANEL_WIDTH, HEADER_HEIGHT + index // 2 * panel_height
        parts += [f'<g transform="translate({x} {y})">', *_panel(report, summary), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _ordered(report: Report) -> list[Entry]:
    return sorted(report.entries, key=lambda entry: list(Precision).index(entry.precision))


def _panel(report: Report, summary: WorkloadSummary) -> list[str]:
    ceiling = summary.roofline_tokens_per_second
    scale = BAR_WIDTH / max(ceiling, *(figures.tokens_per_second for figures in summary.engines.values()))
    line_x, bottom = LABEL_WIDTH + ceiling * scale, (len(report.entries) + 1) * ROW_HEIGHT
    parts = [
        _text(LABEL_WIDTH - 6, 12, summary.workload.name, 'text-anchor="end" font-weight="bold"'),
        _text(line_x, 12, f"float32 roofline {ceiling:.0f}", 'text-anchor="middle" fill="#cf222e"'),
        f'<path d="M{line_x:.1f} 16V{bottom}" stroke="#cf222e" stroke-dasharray="3"/>',
    ]
    for row, entry in enumerate(_ordered(report), 1):
        speed, y = summary.engines[entry.name].tokens_per_second, row * ROW_HEIGHT
        parts += [
            _text(LABEL_WIDTH - 6, y + 12, entry.name, 'text-anchor="end"'),
            _rectangle(LABEL_WIDTH, y, speed * scale, ROW_HEIGHT - 4, COLORS[entry.role][entry.precision]),
            _text(LABEL_WIDTH + speed * scale + 4, y + 12, f"{speed:.{int(speed < 100)}f}"),
        ]
    return parts


def _rectangle(x: float, y: float, width: float, height: float, color: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.1f}" height="{height}" fill="{color}"/>'


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" {attributes}>{escape(words)}</text>'
