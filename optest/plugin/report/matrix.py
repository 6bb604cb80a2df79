"""The page's table of operators by place and dtype, and the list of tests behind each of its cells."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ...numerics.dtypes import DTYPES
from .digest import LETTERS, Entry, counted, first_line, group, in_order, share
from .markup import Markup, tag
from .model import Check, Outcome, Subject

_ROWS_A_HEAD = 14
# Worst first: a cell shows the worst that it holds. Each has a sign too, for readers who cannot tell hues.
_SIGNS = {"failed": "✗", "passed": "✓", "xfailed": "!", "skipped": "−", "never": "?"}  # noqa: RUF001
_WORDS = {"xfailed": "failed as expected", "never": "never tested"}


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

    def tolerance_used(self) -> float:
        return max((c.tolerance_used for _, c in self.entries if c.status != "xfailed"), default=0.0)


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


def matrix(cells: Sequence[Cell]) -> Markup:
    checked = {cell.dtype for cell in cells if cell.entries}
    # Columns that hold only gaps go last, where the window may cut them off.
    dtypes = in_order(checked, DTYPES) + in_order({cell.dtype for cell in cells} - checked, DTYPES)
    names = tag("tr", (tag("th", name, scope="col") for name in ["Operator", "Place", *dtypes]))
    bodies, since_names = [], 0
    for operator, its_cells in group(cells, lambda cell: cell.operator).items():
        # The table may scroll sideways, and a head cannot stick to the window from inside such a box.
        if since_names >= _ROWS_A_HEAD:
            bodies.append(tag("tbody", names))
            since_names = 0
        places = group(its_cells, lambda cell: cell.where)
        failed = any(check.status == "failed" for cell in its_cells for _, check in cell.entries)
        label = [operator, " ", badge("failed")] if failed else operator
        rows: list[Markup] = []
        for where, row in places.items():
            by_dtype = {cell.dtype: cell for cell in row}
            name = None if rows else tag("th", label, rowspan=len(places), scope="rowgroup")
            shown = (tag("td", _overview(by_dtype[dtype]) if dtype in by_dtype else None) for dtype in dtypes)
            rows.append(tag("tr", name, tag("th", where, scope="row"), shown))
        bodies.append(tag("tbody", rows))
        since_names += len(rows)
    table = tag("table", tag("thead", names), bodies, class_="matrix")
    return tag("div", _legend(), tag("div", table, class_="wide"))


def listing(cells: Sequence[Cell], failure_anchors: dict[int, str]) -> list[Markup]:
    """For each operator, every check with its test. `failure_anchors` is keyed by the test's `id()`."""
    blocks = []
    for operator, its_cells in group(cells, lambda cell: cell.operator).items():
        counts = Counter(check.status for cell in its_cells for _, check in cell.entries)
        counts["never"] = sum(len(cell.gaps) for cell in its_cells)
        summary = tag("summary", tag("b", operator), " ", tally(counts))
        tables = (_cell_table(cell, failure_anchors) for cell in its_cells)
        blocks.append(tag("details", summary, tables, class_="operator"))
    return blocks


def badge(status: str, text: object = None, title: str | None = None) -> Markup:
    return tag(
        "span", text or _WORDS.get(status, status), class_=f"badge {status.replace(' ', '-')}", title=title
    )


def tally(counts: Counter[str]) -> list[Markup]:
    shown = [status for status in in_order(counts, _SIGNS) if counts[status]]
    return [badge(status, f"{counts[status]:,} {_WORDS.get(status, status)}") for status in shown]


def meter(ratio: float) -> Markup:
    level = "over" if ratio > 1 else "near" if ratio > 0.75 else "within"
    bar = tag("progress", value=f"{min(ratio, 1):.2f}", class_=level, aria_hidden="true")
    return tag("span", bar, share(ratio), class_="meter")


def _overview(cell: Cell) -> Markup:
    chips = []
    for kind, counts in cell.statuses().items():
        statuses = in_order(counts, _SIGNS)
        words = ", ".join(_WORDS[s] if s == "never" else f"{counts[s]} {_WORDS.get(s, s)}" for s in statuses)
        text = LETTERS.get(kind, kind) + _SIGNS.get(statuses[0], "")
        chips.append(badge(statuses[0], text, f"{kind}: {words}"))
    measured = any(check.status in ("passed", "failed") for _, check in cell.entries)
    loosened = any(check.loosened for _, check in cell.entries)
    used = tag("small", share(cell.tolerance_used()), " *" * loosened) if measured else None
    return tag("a", tag("span", chips), used, href=f"#{cell.anchor}")


def _legend() -> Markup:
    kinds = ", ".join(f"{letter} {kind}" for kind, letter in LETTERS.items())
    signs = (badge(status, f"{sign} {_WORDS.get(status, status)}") for status, sign in _SIGNS.items())
    figure = "The figure is the largest share of a tolerance used; * marks a loosened one."
    return tag("p", signs, tag("br"), f"{kinds}. {figure} A cell leads to its tests.", class_="legend")


def _cell_table(cell: Cell, failure_anchors: dict[int, str]) -> Markup:
    rows = [_check_row(test, check, failure_anchors.get(id(test))) for test, check in cell.entries]
    rows += [
        tag("tr", tag("td", badge("never")), tag("td", kind), tag("td"), tag("td")) for kind in cell.gaps
    ]
    title = tag("h3", f"{cell.operator} on {cell.where} in {cell.dtype}")
    return tag("div", title, tag("table", rows, class_="checks"), id=cell.anchor, class_="cell")


def _check_row(test: Outcome, check: Check, failure_anchor: str | None) -> Markup:
    facts = [f"{count:,} {outcome}" for outcome, count in check.cases.items() if count]
    remarks = [f"Cases: {', '.join(facts)}."] if facts else []
    if check.count > 1:
        remarks.append(f"{counted(check.count, 'check')}.")
    if check.status != "passed":
        remarks.insert(0, first_line(check.message))
    name = tag("code", test.id)
    about = [
        tag("a", name, href=f"#{failure_anchor}") if failure_anchor else name,
        tag("div", " ".join([*remarks, *check.notes]), class_="remark") if remarks or check.notes else None,
        (tag("div", f"Loosened: {what}", class_="loosened") for what in check.loosened),
    ]
    used = meter(check.tolerance_used) if check.status != "skipped" and check.count else None
    return tag(
        "tr", tag("td", badge(check.status)), tag("td", check.check), tag("td", used), tag("td", about)
    )
