"""The figures of h100.py beside their targets, as Markdown and JSON."""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

from serving import BenchmarkError


@dataclass(frozen=True)
class Row:
    figure: str
    value: float
    target: float | None = None
    at_most: bool = False  # Otherwise the target is a floor.
    note: str = ""

    def markdown(self) -> str:
        value = f"{self.value:,.0f}" if abs(self.value) >= 100 else f"{self.value:.2f}"
        target = met = ""
        if self.target is not None:
            target = f"{'at most' if self.at_most else 'at least'} {self.target:,g}"
            within = self.value <= self.target if self.at_most else self.value >= self.target
            met = "yes" if within else "no"
        return f"| {self.figure} | {value} | {target} | {met} | {self.note} |"


class Table:
    """Collects rows. A part that fails is reported, and the others still run."""

    def __init__(self) -> None:
        self.device = ""
        self.rows: list[Row] = []
        self.kernels: dict[str, str] = {}
        self.failures: list[str] = []

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except (BenchmarkError, OSError) as error:
            self.failures.append(f"{name} failed: {error}")
        print(f"{name}: {time.monotonic() - start:.1f} s", file=sys.stderr, flush=True)

    def markdown(self) -> str:
        blocks = [f"{name}:\n\n```\n{text}```" for name, text in self.kernels.items()]
        if self.rows:
            head = ["| Figure | Measured | Target | Met | Note |", "|---|---:|---|---|---|"]
            blocks += [self.device, "\n".join(head + [row.markdown() for row in self.rows])]
        return "\n\n".join(blocks + self.failures) + "\n"

    def write(self, out: Path) -> None:
        content = vars(self) | {"rows": [asdict(row) for row in self.rows]}
        (out / "table.json").write_text(json.dumps(content, indent=2) + "\n")
        (out / "table.md").write_text(self.markdown())
