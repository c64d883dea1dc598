"""The table and the chart of a comparison."""

from dataclasses import dataclass
from html import escape

WIDTH, LABEL_WIDTH, BAR_WIDTH, ROW_HEIGHT, TOP = 860, 290, 400, 34, 44
OURS, THEIRS = "#1f6feb", "#afb8c1"


@dataclass(frozen=True)
class Row:
    model: str
    test: str
    ours: float
    theirs: float
    is_rate: bool  # in tokens per second, where more is better

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs


def figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def table(rows: list[Row]) -> str:
    lines = ["| Model | Test | Kamerton | llama.cpp | Ratio |"]
    lines.append("| --- | --- | ---: | ---: | ---: |")
    for row in rows:
        cells = [row.model, row.test, figure(row.ours), figure(row.theirs), f"{row.ratio:.2f}x"]
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(content)}</text>'


def bar(x: float, y: float, length: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{length:.0f}" height="13" fill="{colour}"/>'


def chart(rows: list[Row]) -> str:
    """A pair of bars for each rate, scaled so that all of llama.cpp's are equally long."""
    rates = [row for row in rows if row.is_rate]
    unit = BAR_WIDTH / max([1.0, *(row.ratio for row in rates)])
    height = TOP + ROW_HEIGHT * len(rates) + 6
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        'font-family="sans-serif" font-size="13" fill="#1f2328">',
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        text(LABEL_WIDTH - 10, 25, "Tokens per second", "end"),
        bar(LABEL_WIDTH, 14, 13, OURS),
        text(LABEL_WIDTH + 19, 25, "Kamerton"),
        bar(LABEL_WIDTH + 110, 14, 13, THEIRS),
        text(LABEL_WIDTH + 129, 25, "llama.cpp"),
    ]
    for index, row in enumerate(rates):
        y = TOP + ROW_HEIGHT * index
        length = unit * row.ratio
        parts += [
            text(LABEL_WIDTH - 10, y + 18, f"{row.model}  {row.test}", "end"),
            bar(LABEL_WIDTH, y, length, OURS),
            text(LABEL_WIDTH + length + 6, y + 11, f"{figure(row.ours)} ({row.ratio:.1f}x)"),
            bar(LABEL_WIDTH, y + 14, unit, THEIRS),
            text(LABEL_WIDTH + unit + 6, y + 25, figure(row.theirs)),
        ]
    return "\n".join([*parts, "</svg>\n"])
