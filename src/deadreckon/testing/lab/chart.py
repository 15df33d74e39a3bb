"""The results as an SVG: a row for each policy, and a column of bars for each measure."""

from collections.abc import Callable
from html import escape

from deadreckon.testing.lab.experiment import CONTRACTS, PROXY, Measures, PolicyResult

_LABELS, _COLUMN, _BAR, _ROW, _MARGIN = 170, 170, 115, 22, 16
_OURS, _OTHERS = "#0b62a4", "#9aa5b1"
_COLUMNS: dict[str, Callable[[Measures], float]] = {
    "Wrong with no person, %": lambda m: 100 - 100 * m.unaided_successes / m.episodes,
    "Wrong with a person, %": lambda m: 100 - 100 * m.successes / m.episodes,
    "Duplicates per 100": lambda m: 100 * m.duplicates / m.episodes,
    "False claims, %": lambda m: 100 * m.false_claims / m.episodes,
    "Questions per 100": lambda m: 100 * m.questions / m.episodes,
    "Mean time, minutes": lambda m: m.mean_seconds / 60,
}


def _text(x: float, y: float, text: str, *, bold: bool = False) -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" font-weight="{700 if bold else 400}">{escape(text)}</text>'


def svg(results: list[PolicyResult], seed: int) -> str:
    title = f"Fault lab: {results[0].total.episodes} episodes a row, seed {seed}, scripted agents. Shorter is better."
    parts, y = [_text(_MARGIN, 26, title)], 26
    longest = {name: max(value(result.total) for result in results) or 1 for name, value in _COLUMNS.items()}
    columns = [(_MARGIN + _LABELS + i * _COLUMN, *column) for i, column in enumerate(_COLUMNS.items())]
    for contracts, heading in CONTRACTS.items():
        if not (rows := [result for result in results if result.contracts == contracts]):
            continue
        parts.append(_text(_MARGIN, y := y + _ROW + 14, heading, bold=True))
        y += _ROW
        parts += [_text(x, y, name) for x, name, _ in columns]
        for result in rows:
            colour = _OURS if result.policy.startswith("deadreckon") else _OTHERS
            parts.append(_text(_MARGIN, y := y + _ROW, result.policy, bold=result.policy in ("deadreckon", PROXY)))
            for x, name, value in columns:
                length = _BAR * value(result.total) / longest[name]
                parts.append(f'<rect x="{x}" y="{y - 12}" width="{length:.1f}" height="15" fill="{colour}"/>')
                parts.append(_text(x + length + 5, y, f"{value(result.total):.1f}"))
    width, height = _MARGIN + _LABELS + len(columns) * _COLUMN, y + _MARGIN
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'role="img" font-family="sans-serif" font-size="13" fill="#1f2933"><title>{escape(title)}</title>'
        '<rect width="100%" height="100%" fill="#fff"/>'
    )
    return "\n".join([opening, *parts, "</svg>\n"])
