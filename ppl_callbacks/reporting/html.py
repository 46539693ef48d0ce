"""Render a report as one self-contained HTML page, with inline SVG charts and no scripts or external resources."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from importlib.resources import files

from ppl_callbacks.fileio import write_text_atomic
from ppl_callbacks.reporting import tables
from ppl_callbacks.reporting.tables import HeatMap, Report, Table
from ppl_callbacks.results.outputs import HTML_PROLOGUE, validate_replaceable

_WIDTH, _HEIGHT = 880, 280
_MARGIN_LEFT, _MARGIN_RIGHT, _MARGIN_TOP, _MARGIN_BOTTOM = 56, 20, 14, 44
_COLORS = ("#2563eb", "#d97706", "#059669", "#db2777", "#7c3aed", "#0891b2", "#65a30d", "#dc2626")
_HEAT_MAP_MAX_BITS = 16


@dataclass(frozen=True)
class Series:
    """One line of a chart, with an optional shaded band around it."""

    name: str
    points: Sequence[tuple[float, float]]
    band: Sequence[tuple[float, float, float]] = ()  # x, low, high


def write_report(report: Report, path: str | os.PathLike[str]) -> None:
    """Write the page of one model or run to `path`."""
    sections = [
        render_paragraph(report.subtitle, muted=True),
        *map(render_paragraph, report.notes),
        render_paragraph(tables.describe_settings(report.result), muted=True),
        _render_curve_section(report),
        *map(render_table, report.tables),
        render_table(tables.build_domain_table(report.result, report.change)),
        _render_context_section(report),
        render_table(tables.build_worsened_table(report)),
    ]
    if report.heat_maps:
        caption = render_paragraph(
            f"Redder is more surprising, up to {_HEAT_MAP_MAX_BITS} bits. Hover for the value.", muted=True
        )
        sections.append(f"<h2>Surprise by token</h2>{caption}{render_heat_maps(report.heat_maps)}")
    write_page(path, render_page(report.title, sections))


def write_page(path: str | os.PathLike[str], html: str) -> None:
    """Write `html` from `render_page`. It replaces an earlier report, and no other file."""
    validate_replaceable("report", path, "report")
    write_text_atomic(path, html)


def render_page(title: str, sections: Sequence[str]) -> str:
    """Return a complete HTML document. `sections` are already HTML, and are not escaped."""
    style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    return (
        f"{HTML_PROLOGUE}<title>{escape(title)}</title><style>{style}</style></head>"
        f"<body><h1>{escape(title)}</h1>{''.join(sections)}</body></html>"
    )


def render_paragraph(text: str, *, muted: bool = False) -> str:
    """Return `text` as an escaped paragraph, in gray if `muted`."""
    return f'<p class="muted">{escape(text)}</p>' if muted else f"<p>{escape(text)}</p>"


def render_table(table: Table) -> str:
    """Return `table` with its title, or an empty string if it has no rows."""
    if not table.rows:
        return ""
    column_attributes = [' class="text"' if is_text else "" for is_text in table.text_column_mask]

    def render_row(tag: str, cells: Sequence[tables.Cell]) -> str:
        elements = (
            f"<{tag}{attributes}>{escape(tables.format_cell(cell, column))}</{tag}>"
            for cell, column, attributes in zip(cells, table.columns, column_attributes, strict=True)
        )
        return f"<tr>{''.join(elements)}</tr>"

    body = render_row("th", table.columns) + "".join(render_row("td", cells) for cells in table.rows)
    return f'<h2>{escape(table.title)}</h2><div class="scroll"><table>{body}</table></div>'


def render_heat_maps(heat_maps: Sequence[HeatMap]) -> str:
    """Return `heat_maps` with inline styles, since W&B displays them without the report's stylesheet."""
    return "".join(
        f'<p><b>{escape(heat_map.name)}</b></p><pre style="white-space:pre-wrap;overflow-wrap:anywhere">'
        f"{''.join(_render_token(*token) for token in heat_map.tokens)}</pre>"
        for heat_map in heat_maps
    )


def render_line_chart(
    series_list: Sequence[Series], x_label: str, *, best_x: float | None = None, log2_x: bool = False
) -> str:
    """Return an SVG chart and its legend, or an empty string if no point is finite.

    `best_x` draws a vertical line labeled 'best'. With `log2_x`, each x value is a base-2 exponent.
    """
    finite_points = [[(x, y) for x, y in series.points if math.isfinite(y)] for series in series_list]
    finite_bands = [[span for span in series.band if math.isfinite(span[1] + span[2])] for series in series_list]
    x_values = [x for points in finite_points for x, _ in points]
    y_values = [y for points in finite_points for _, y in points]
    y_values += [y for band in finite_bands for _, *bounds in band for y in bounds]
    if not x_values:
        return ""
    x_min, x_max = min(x_values), max(max(x_values), min(x_values) + 1)
    padding = max((max(y_values) - min(y_values)) * 0.06, abs(max(y_values)) * 1e-3, 1e-3)
    y_min, y_max = min(y_values) - padding, max(y_values) + padding

    def scale_x(x: float) -> float:
        return round(_MARGIN_LEFT + (x - x_min) / (x_max - x_min) * (_WIDTH - _MARGIN_LEFT - _MARGIN_RIGHT), 1)

    def scale_y(y: float) -> float:
        return round(_MARGIN_TOP + (y_max - y) / (y_max - y_min) * (_HEIGHT - _MARGIN_TOP - _MARGIN_BOTTOM), 1)

    def format_points(points: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{scale_x(x)},{scale_y(y)}" for x, y in points)

    axis_y = _HEIGHT - _MARGIN_BOTTOM
    elements = [_render_label(x_label, _WIDTH / 2, _HEIGHT - 6)]
    for y in _compute_ticks(y_min, y_max):
        elements.append(f'<path class="grid" d="M{_MARGIN_LEFT} {scale_y(y)}H{_WIDTH - _MARGIN_RIGHT}"/>')
        elements.append(_render_label(f"{y:.5g}", _MARGIN_LEFT - 8, scale_y(y) + 4, "end"))
    for x in _compute_ticks(x_min, x_max, min_spacing=1):
        elements.append(_render_label(f"{2**x if log2_x else x:,.0f}", scale_x(x), axis_y + 18))
    if best_x is not None and x_min <= best_x <= x_max:
        elements.append(f'<path class="best" d="M{scale_x(best_x)} {_MARGIN_TOP}V{axis_y}"/>')
        elements.append(_render_label("best", scale_x(best_x), _MARGIN_TOP - 3))
    legend = []
    for index, (series, points, band) in enumerate(zip(series_list, finite_points, finite_bands, strict=True)):
        color = _COLORS[index % len(_COLORS)]
        outline = [(x, low) for x, low, _ in band] + [(x, high) for x, _, high in reversed(band)]
        elements.append(f'<polygon points="{format_points(outline)}" fill="{color}" opacity=".14"/>')
        elements.append(f'<polyline points="{format_points(points)}" fill="none" stroke="{color}" stroke-width="2"/>')
        if len(points) <= 60:
            elements += [f'<circle cx="{scale_x(x)}" cy="{scale_y(y)}" r="3" fill="{color}"/>' for x, y in points]
        legend.append(f'<span><i style="background:{color}"></i>{escape(series.name)}</span>')
    svg_tag = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Bits per byte by {escape(x_label)}">'
    return f'{svg_tag}{"".join(elements)}</svg><p class="legend">{"".join(legend)}</p>'


def _compute_ticks(low: float, high: float, min_spacing: float = 0) -> list[float]:
    """Return ticks from `low` to `high`, spaced by 1, 2 or 5 times a power of ten."""
    raw_spacing = (high - low) / 6
    magnitude = 10 ** math.floor(math.log10(raw_spacing))
    spacing = max(min_spacing, next(magnitude * k for k in (1, 2, 5, 10) if magnitude * k >= raw_spacing))
    return [index * spacing for index in range(math.ceil(low / spacing), math.floor(high / spacing) + 1)]


def _render_label(text: str, x: float, y: float, alignment: str = "middle") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{alignment}">{escape(text)}</text>'


def _render_token(text: str, bits: float) -> str:
    alpha = 0.7 * min(1, bits / _HEAT_MAP_MAX_BITS) if math.isfinite(bits) else 0.7
    return f'<span title="{bits:.1f} bits" style="background:rgba(239,68,68,{alpha:.2f})">{escape(text)}</span>'


def _render_curve_section(report: Report) -> str:
    curve = report.curve
    points = [(point.step, point.bpb) for point in curve]
    band = [(point.step, point.bpb - point.change_margin, point.bpb + point.change_margin) for point in curve]
    series_list = [
        Series("(all), with the 95% interval of its change since the first point", points, band),
        *(Series(name, [(point.step, point.domains[name]) for point in curve]) for name in report.result.domains),
    ]
    chart = render_line_chart(series_list, "optimizer step", best_x=report.best_step)
    return chart and f"<h2>Bits per byte</h2>{chart}"


def _render_context_section(report: Report) -> str:
    edges = tables.get_context_edges(report.result)
    if len(edges) < 2:
        return ""
    series_list = []
    for name, result in {"(all)": report.result, **report.result.domains}.items():
        rows = tables.build_context_table(result, edges).rows
        series_list.append(Series(name, [(math.log2(int(length)), float(bpb)) for length, bpb, _ in rows]))
    chart = render_line_chart(series_list, "tokens of context, up to", log2_x=True)
    return chart and f"<h2>Bits per byte by context length</h2>{chart}"
