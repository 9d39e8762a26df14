"""The result of an audit, as text and as HTML."""

from __future__ import annotations

import html
import textwrap
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fxkit._stored import stored

#: The first is only for the boxes that have a kernel.
STAGES = ("kernel", "fx", "forward", "backward", "inductor", "export", "onnx", "gradient")
Status = Literal["kept", "dissolved", "differs", "failed", "skipped"]
_COLOURS = {"kept": "#1a7f37", "skipped": "#6e7781"}


@stored("AuditRow")
class AuditRow(NamedTuple):
    """One box at one stage. A bad row's ``detail`` says what to do.

    Example:
        >>> fxkit.AuditRow("mylib::bar", "export", "kept", "").is_ok
        True
    """

    box: str
    stage: str
    status: Status
    detail: str

    @property
    def is_ok(self) -> bool:
        """Whether the box is kept, or the stage does not concern it."""
        return self.status in ("kept", "skipped")


@stored("AuditReport")
@dataclass(frozen=True, repr=False)
class AuditReport:
    """What :func:`audit` found: a row for each box and stage. Printed, it is a table.

    Example:
        >>> print(fxkit.AuditReport([fxkit.AuditRow("mylib::bar", "fx", "kept", "")]))
        box         fx
        mylib::bar  kept
    """

    rows: list[AuditRow]

    @property
    def ok(self) -> bool:
        """Whether every row is kept or skipped."""
        return all(row.is_ok for row in self.rows)

    def _grid(self) -> list[list[str]]:
        """The table: a line of headings, then each box with its statuses."""
        stages = [stage for stage in STAGES if any(row.stage == stage for row in self.rows)]
        found = {(row.box, row.stage): row.status for row in self.rows}
        boxes = dict.fromkeys(row.box for row in self.rows)
        lines = [[box, *(found.get((box, stage), "") for stage in stages)] for box in boxes]
        return [["box", *stages], *lines]

    def _notes(self) -> list[tuple[str, str]]:
        """Each detail once, after the boxes and stages that it is about."""
        about: dict[str, list[AuditRow]] = {}
        for row in self.rows:
            # Most boxes have no registered backward, which needs no note.
            if row.detail and (row.status, row.stage) != ("skipped", "gradient"):
                about.setdefault(row.detail, []).append(row)

        notes = []
        for detail, rows in about.items():
            boxes = ", ".join(dict.fromkeys(row.box for row in rows))
            stages = ", ".join(dict.fromkeys(row.stage for row in rows))
            notes.append((f"{boxes} ({stages})", detail))
        return notes

    def __repr__(self) -> str:
        if not self.rows:
            return "The model called no box. Make one with fxkit.wrap or a Registry."
        grid = self._grid()
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in grid]
        for heading, detail in self._notes():
            wrapped = (textwrap.fill(line, 96) for line in detail.splitlines())
            lines += ["", f"{heading}:", textwrap.indent("\n".join(wrapped), "    ")]
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        if not self.rows:
            return f"<p>{self!r}</p>"
        head, *body = self._grid()

        def cell(status: str) -> str:
            return f'<td style="color:{_COLOURS.get(status, "#cf222e")}">{status}</td>'

        rows = ["".join(f"<th>{name}</th>" for name in head)]
        rows += [f"<th>{html.escape(box)}</th>{''.join(map(cell, rest))}" for box, *rest in body]
        table = "".join(f"<tr>{row}</tr>" for row in rows)
        notes = "".join(
            f"<dt>{html.escape(heading)}</dt><dd>{html.escape(detail)}</dd>"
            for heading, detail in self._notes()
        )
        return f"<table>{table}</table><dl>{notes}</dl>"
