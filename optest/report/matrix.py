"""The page's table of operators by place and dtype, as data."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ..numerics.dtypes import DTYPES
from .digest import LETTERS, Entry, group, in_order
from .model import Subject

# The table may scroll sideways, and a head cannot stick to the window from inside such a box: it is repeated.
_ROWS_A_HEAD = 14


@dataclass
class Cell:
    operator: str
    where: str
    dtype: str
    anchor: str
    entries: list[Entry] = field(default_factory=list)
    gaps: list[str] = field(default_factory=list)
    """The checks that were never made."""

    def statuses(self) -> dict[str, Counter[str]]:
        """For each kind of check, how many ended each way."""
        kinds = {kind: Counter(never=1) for kind in self.gaps}
        for _, check in self.entries:
            kinds.setdefault(check.check, Counter())[check.status] += 1
        return {kind: kinds[kind] for kind in in_order(kinds, LETTERS)}

    def tolerance_used(self) -> float | None:
        # A check that ended in an error measured nothing.
        measured = [
            c for _, c in self.entries if c.status == "passed" or (c.status == "failed" and c.tolerance_used)
        ]
        return max((check.tolerance_used for check in measured), default=None)

    def is_loosened(self) -> bool:
        return any(check.loosened for _, check in self.entries)


@dataclass
class Block:
    """One operator's cells, and its rows: by place, then by dtype."""

    operator: str
    cells: list[Cell]
    rows: dict[str, dict[str, Cell]]
    repeats_head: bool

    def counts(self) -> Counter[str]:
        counts = Counter(check.status for cell in self.cells for _, check in cell.entries)
        return counts + Counter(never=sum(len(cell.gaps) for cell in self.cells))


def build_cells(entries: Iterable[Entry], gaps: Iterable[Subject]) -> list[Cell]:
    cells: dict[tuple[str, str, str], Cell] = {}

    def cell_of(subject: Subject) -> Cell:
        key = subject.operator, subject.where, subject.dtype
        return cells.get(key) or cells.setdefault(key, Cell(*key, anchor=f"cell-{len(cells)}"))

    for test, check in entries:
        cell_of(check.subject).entries.append((test, check))
    for gap in gaps:
        cell_of(gap).gaps.append(gap.check)
    rank = {name: index for index, name in enumerate(in_order({key[2] for key in cells}, DTYPES))}
    return sorted(cells.values(), key=lambda cell: (cell.operator, cell.where, rank[cell.dtype]))


def columns(cells: Sequence[Cell]) -> list[str]:
    """The dtypes. Those that hold only gaps go last, where the window may cut them off."""
    checked = {cell.dtype for cell in cells if cell.entries}
    return in_order(checked, DTYPES) + in_order({cell.dtype for cell in cells} - checked, DTYPES)


def build_blocks(cells: Sequence[Cell]) -> list[Block]:
    blocks, since_head = [], 0
    for operator, its_cells in group(cells, lambda cell: cell.operator).items():
        places = group(its_cells, lambda cell: cell.where)
        rows = {where: {cell.dtype: cell for cell in row} for where, row in places.items()}
        repeats_head = since_head >= _ROWS_A_HEAD
        blocks.append(Block(operator, its_cells, rows, repeats_head))
        since_head = len(rows) + (0 if repeats_head else since_head)
    return blocks
