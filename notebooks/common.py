"""What the notebooks share: the size switch, the look of plots, and tables."""

import os
from collections.abc import Iterable, Sequence

import matplotlib.pyplot as plt
from IPython.display import Markdown
from matplotlib.figure import Figure

QUICK = os.environ.get("JNORM_QUICK_NOTEBOOKS") == "1"
BLUE, RED, GREEN, SKY, GREY = "#0072B2", "#D55E00", "#009E73", "#56B4E9", "#666666"

plt.rcParams.update(
    {
        "axes.axisbelow": True,
        "axes.grid": True,
        "axes.spines.right": False,
        "axes.spines.top": False,
        "axes.titlesize": 11,
        "grid.color": "#e6e6e6",
    }
)


def panels(title: str, count: int = 1, height: float = 4, **options: bool) -> tuple[Figure, list]:
    """A figure, and its row of axes."""
    figure = plt.figure(figsize=(9, height), layout="constrained")
    axes = figure.subplots(1, count, squeeze=False, **options)
    figure.suptitle(title)
    return figure, list(axes[0])


def legend_below(figure: Figure, columns: int = 4) -> None:
    """Puts the first panel's legend under the figure, where it hides no data."""
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="outside lower center", ncols=columns, frameon=False)


def table(header: Sequence[str], rows: Iterable[Sequence[object]], style: str = ".3g") -> Markdown:
    """A Markdown table. `style` formats the floats."""

    def line(cells: Sequence[object]) -> str:
        texts = (format(cell, style) if isinstance(cell, float) else str(cell) for cell in cells)
        return f"| {' | '.join(texts)} |"

    return Markdown("\n".join(map(line, [header, [":--"] * len(header), *rows])))
