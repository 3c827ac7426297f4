"""A report as Markdown tables."""

from collections.abc import Callable

from benchmarks.peers.entries import Precision
from benchmarks.peers.report import Report
from benchmarks.peers.summary import Figures

Rows = list[list[str]]


def markdown(report: Report) -> str:
    def rows(heading: str, cell: Callable[[Figures], str]) -> Rows:
        body = [
            [entry.name, *(cell(each.engines[entry.name]) for each in report.workloads)] for entry in report.entries
        ]
        return [[heading, *(each.workload.name for each in report.workloads)], *body]

    speeds = rows("Tokens a second: median (range)", _speed)
    speeds.append(["roofline", *(f"{each.roofline_tokens_per_second:.1f}" for each in report.workloads)])
    ratios = rows("Over the best peer of equal precision", lambda figures: _optional("{:.2f}x", figures.over_best_peer))
    for precision in Precision:
        if precision in report.workloads[0].best_peers:
            ratios.append([f"best {precision} peer", *(each.best_peers[precision] for each in report.workloads)])
    shares = rows("Share of the float32 roofline", lambda figures: f"{figures.roofline_share:.0%}")
    agreements = rows(
        f"Greedy tokens before a difference from {report.agreement_reference}",
        lambda figures: _optional("{:.1%}", figures.greedy_agreement),
    )
    memory = rows("Peak resident memory, MB", lambda figures: _megabytes(figures.peak_bytes))
    memory[0] += ["after imports", "loading"]
    for row in memory[1:]:
        row += [_megabytes(report.loads[row[0]][key]) for key in ("imports_bytes", "load_peak_bytes")]

    limits = report.limits
    flops, bandwidth = limits.flops_per_second / 1e9, limits.bytes_per_second / 1e9
    heading = f"{report.title}, seed: {report.seed}\n\n"
    heading += f"Limits: {flops:.0f} GFLOP/s in float32, {bandwidth:.1f} GB/s read."
    tables = [as_table(each) for each in (speeds, ratios, _leads(report), shares, agreements, memory) if len(each) > 1]
    return "\n\n".join([heading, *tables, _notes(report)]) + "\n"


def _leads(report: Report) -> Rows:
    rows = [["Our fastest unquantized mode over that of", *(each.workload.name for each in report.workloads)]]
    for engine in report.workloads[0].unquantized_leads:
        leads = [each.unquantized_leads[engine] for each in report.workloads]
        rows.append([engine, *(f"{lead.ratio:.2f}x ({lead.ours} / {lead.theirs})" for lead in leads)])
    return rows


def _notes(report: Report) -> str:
    lines = []
    for entry in report.entries:
        versions = ", ".join(" ".join(pair) for pair in report.loads[entry.name]["versions"].items())
        lines.append(f"- {entry.name} ({entry.precision}; {versions}): {entry.arithmetic}")
    return "\n".join(lines + [f"- {name} was skipped: {reason}" for name, reason in report.skipped.items()])


def _speed(figures: Figures) -> str:
    return f"{figures.tokens_per_second:.1f} ({min(figures.runs):.1f}-{max(figures.runs):.1f})"


def _optional(template: str, value: float | None) -> str:
    return "-" if value is None else template.format(value)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.0f}"


def as_table(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)
