"""The results as a Markdown table, JSON and an SVG chart."""

import json
import statistics
from dataclasses import asdict, dataclass, field
from html import escape
from pathlib import Path

from comparison.cases import CASES, Sample
from comparison.engines import ENGINES, Ours
from measuring import spread

_BASELINE = "dbos"
_MARGIN, _LABELS, _BAR, _ROW, _WIDTH = 16, 190, 440, 22, 720


@dataclass
class Result:
    case: str
    engine: str
    turns: int
    samples: list[Sample] = field(default_factory=list)

    @property
    def values(self) -> list[float]:
        return [sample.value for sample in self.samples]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def label(self) -> str:
        with_restic = CASES[self.case].has_workspace and self.engine == "dbos"
        return "DBOS with restic" if with_restic else ENGINES[self.engine].label


def _by_case(results: list[Result]) -> dict[str, list[Result]]:
    return {name: rows for name in CASES if (rows := [each for each in results if each.case == name and each.samples])}


def table(results: list[Result]) -> str:
    lines = []
    for name, rows in _by_case(results).items():
        baseline = next((row.median for row in rows if row.engine == _BASELINE), None)
        lines += [f"| {CASES[name].title} | Turns a task | Median (range) | Ratio to DBOS |", "|---|---|---|---|"]
        for row in rows:
            parts = ", ".join(f"{part} {value:.3g}" for part, value in row.samples[-1].parts.items())
            ratio = f"{row.median / baseline:.3g}" if baseline else ""
            lines.append(f"| {row.label} | {row.turns} | {parts or spread(row.values)} | {ratio} |")
        lines.append("")
    return "\n".join(lines)


def _text(x: float, y: float, text: str, weight: int = 400) -> str:
    return f'<text x="{x:.0f}" y="{y}" font-weight="{weight}">{escape(text)}</text>'


def chart(results: list[Result]) -> str:
    title = "deadreckon and its peers. A bar is the median, and its line the range."
    parts, y, left = [_text(_MARGIN, 26, title)], 26, _MARGIN + _LABELS
    for name, rows in _by_case(results).items():
        better = "longer" if CASES[name].more_is_better else "shorter"
        parts.append(_text(_MARGIN, y := y + _ROW + 14, f"{CASES[name].title} ({better} is better)", 700))
        scale = _BAR / max(max(row.values) for row in rows)
        for row in rows:
            colour = "#0b62a4" if issubclass(ENGINES[row.engine], Ours) else "#9aa5b1"
            low, high = left + scale * min(row.values), left + scale * max(row.values)
            parts += [
                _text(_MARGIN, y := y + _ROW, row.label),
                f'<rect x="{left}" y="{y - 12}" width="{scale * row.median:.1f}" height="15" fill="{colour}"/>',
                f'<path d="M{low:.1f} {y - 4.5}H{high:.1f}" stroke="#1f2933"/>',
                _text(high + 6, y, f"{float(f'{row.median:.3g}'):,g}"),
            ]
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" viewBox="0 0 {_WIDTH} {y + _MARGIN}" role="img" '
        f'font-family="sans-serif" font-size="13" fill="#1f2933"><title>{title}</title>'
        '<rect width="100%" height="100%" fill="#fff"/>'
    )
    return "\n".join([opening, *parts, "</svg>\n"])


def write(folder: Path, results: list[Result], facts: dict[str, object]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [asdict(each) | {"title": CASES[each.case].title, "median": each.median} for each in results if each.samples]
    (folder / "comparison.json").write_text(json.dumps({"version": 1, **facts, "results": rows}, indent=1) + "\n")
    (folder / "comparison.md").write_text(table(results))
    (folder / "comparison.svg").write_text(chart(results))
