"""Tables for the console, in Markdown."""

from collections.abc import Sequence


def markdown(rows: Sequence[Sequence[str]], words: int) -> str:
    """The first row is the header. So many columns hold `words`, and the others numbers."""
    rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    justify = [str.ljust] * words + [str.rjust] * (len(widths) - words)
    lines = (zip(justify, row, widths, strict=True) for row in rows)
    return "\n".join(f"| {' | '.join(pad(cell, n) for pad, cell, n in line)} |" for line in lines)


def rounded(value: float) -> str:
    """One decimal suits returns, but would turn a small loss into 0.0."""
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
