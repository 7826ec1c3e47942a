"""What a command prints: plain lines, tables, and in a terminal a progress bar below them."""

import sys
import threading
from collections.abc import Sequence
from typing import Any, TextIO

from tqdm import tqdm

_BAR = "{l_bar}{bar}| {n}/{total} [{rate_noinv_fmt}, {remaining} left{postfix}]"


class Console:
    """Prints lines and warnings without tearing the progress bar."""

    def __init__(self) -> None:
        self._bar: tqdm[Any] | None = None

    def say(self, line: str, stream: TextIO | None = None) -> None:
        stream = stream or sys.stdout
        with tqdm.external_write_mode(stream, nolock=True):
            print(line, file=stream, flush=True)

    def warn(self, line: str) -> None:
        self.say(f"Warning: {line}", sys.stderr)

    def start_progress(self, step: int, total: int) -> None:
        """Starts a new bar. Its speed is the mean since then, since steps come in bursts."""
        self.close()
        if sys.stdout.isatty() or type(sys.stdout).__module__.startswith("ipykernel"):
            self._bar = tqdm(
                initial=step,
                total=max(step, total),
                file=sys.stdout,
                unit=" steps",
                bar_format=_BAR,
                dynamic_ncols=True,
                smoothing=0,
                miniters=0,
                leave=False,
            )

    def progress(self, step: int, activity: str) -> None:
        if self._bar is not None:
            self._bar.total = max(self._bar.total or 0, step)
            self._bar.set_postfix_str(activity, refresh=False)
            self._bar.update(step - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def markdown(rows: Sequence[Sequence[str]], words: int) -> str:
    """Formats rows below their header. The first `words` columns are text, the rest numbers."""
    rows = [[cell.replace("|", r"\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    justify = [str.ljust] * words + [str.rjust] * (len(widths) - words)
    lines = (zip(justify, row, widths, strict=True) for row in rows)
    return "\n".join(f"| {' | '.join(pad(cell, n) for pad, cell, n in line)} |" for line in lines)


def rounded(value: float) -> str:
    """Formats a number with one decimal, or with three digits if it is below 10."""
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"


# tqdm's default lock is a semaphore, which outlives a killed run.
tqdm.set_lock(threading.RLock())
