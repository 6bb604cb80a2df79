"""The report as one HTML page that needs no other file and no network."""

import base64
import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from . import digest, picture
from .digest import Entry, counted, first_line, share
from .markup import Markup, tag
from .matrix import badge, build_cells, listing, matrix, meter, tally
from .model import Check, Outcome, Report, Subject, each_check

_OPEN_FAILURES, _CLOSEST = 5, 10
_SCRIPT = """
const filter = document.getElementById("filter");
const cells = [...document.querySelectorAll(".cell")].map(cell => ({
  cell, rows: [...cell.querySelectorAll("tr")].map(row => ({
    row, text: [cell.firstChild, ...row.cells].map(part => part.textContent).join(" ").toLowerCase()
  }))
}));
function applyFilter() {
  const words = filter.value.toLowerCase().split(/\\s+/).filter(Boolean);
  let found = 0;
  for (const {cell, rows} of cells) {
    for (const {row, text} of rows) found += !(row.hidden = !words.every(word => text.includes(word)));
    cell.hidden = rows.every(({row}) => row.hidden);
  }
  for (const operator of document.querySelectorAll(".operator")) {
    operator.hidden = !operator.querySelector(".cell:not([hidden])");
    operator.open = words.length > 0 && found <= 300;
  }
  document.getElementById("found").textContent = words.length ? `${found} found` : "";
}
function reveal(hash) {
  const target = document.getElementById(hash.slice(1));
  if (!target) return;
  if (target.closest("[hidden]")) { filter.value = ""; applyFilter(); }
  const fold = target.closest("details");
  if (fold) fold.open = true;
  target.scrollIntoView();
}
filter.addEventListener("input", applyFilter);
addEventListener("click", event => reveal(event.target.closest("a")?.hash ?? ""));
reveal(location.hash);
"""


def render_page(report: Report) -> str:
    failed = [test for test in report.tests if test.status == "failed"]
    anchors = {id(test): f"failure-{number}" for number, test in enumerate(failed, 1)}
    gaps, untouched = digest.gaps_by_operator(report)
    cells = build_cells(each_check(report.tests), (gap for subjects in gaps.values() for gap in subjects))
    search = tag(
        "input", id="filter", type="search", placeholder="Filter: conv2d cuda failed", aria_label="Filter"
    )
    sections: dict[str, object] = {
        "Failures": [_failure(t, anchors[id(t)], n < _OPEN_FAILURES) for n, t in enumerate(failed)],
        "Did not run": _not_run(report),
        "Operators": cells and matrix(cells),
        "Closest to the limit": _closest(digest.closest_to_limit(report)[:_CLOSEST]),
        "Bluntest": _bluntest(digest.bluntest(report)[:_CLOSEST]),
        "Loosened": _folds(digest.loosenings(report)),
        "Skipped": [*_folds(digest.skip_reasons(report)), *_skipped_without_checks(report)],
        "Partly covered": _folds(digest.by_sentence(report, lambda check: check.notes)),
        "Never tested": _never_tested(gaps, untouched),
        "All checks": [tag("p", search, tag("output", id="found")), listing(cells, anchors)],
        "Run": _run(report),
    }
    shown = {title: title.lower().replace(" ", "-") for title, content in sections.items() if content}
    verdict = _verdict(report)
    body = tag(
        "body",
        tag("h1", "optest report ", badge(verdict, "incomplete" if verdict == "not run" else None)),
        tag("p", f"{counted(len(report.tests), 'test')}: ", tally(Counter(t.status for t in report.tests))),
        (tag("pre", problem, class_="problem") for problem in report.problems),
        (tag("p", warning, class_="loosened") for warning in report.warnings),
        tag("nav", (tag("a", title, href=f"#{anchor}") for title, anchor in shown.items())),
        (tag("section", tag("h2", title), sections[title], id=anchor) for title, anchor in shown.items()),
        tag("script", Markup(_SCRIPT)),
    )
    return "<!doctype html>\n" + tag("html", _head(verdict), body, lang="en") + "\n"


def _verdict(report: Report) -> str:
    statuses = {test.status for test in report.tests} | ({"failed"} if report.problems else set())
    return next((status for status in ("failed", "not run", "passed") if status in statuses), "skipped")


def _head(verdict: str) -> Markup:
    swatches = "".join(
        f".swatch-{index}::before {{ background: rgb{picture.colour_of(ratio)}; }}\n"
        for index, ratio in enumerate(picture.LEGEND.values())
    )
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8") + swatches
    policy = f"default-src 'none'; img-src data:; style-src {_hash(style)}; script-src {_hash(_SCRIPT)}"
    return tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("title", f"optest: {verdict}"),
        tag("style", Markup(style)),
    )


def _hash(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def _failure(test: Outcome, anchor: str, is_open: bool) -> Markup:
    checks = [check for check in test.checks if check.status == "failed" and check.count]
    parts = [_failed_check(check) for check in checks]
    # The test's message is usually its check's again, behind the exception's full name.
    if not any(first_line(check.message).split(": ", 1)[-1] in first_line(test.message) for check in checks):
        parts.insert(0, tag("pre", test.message))
    if test.raised_at:
        parts.append(tag("p", "Raised at ", tag("code", test.raised_at), class_="remark"))
    headline = first_line(checks[0].message if checks else test.message)
    summary = tag("summary", tag("code", test.id), tag("div", headline, class_="remark"))
    return tag("details", summary, parts, id=anchor, class_="failure", open="" if is_open else None)


def _failed_check(check: Check) -> Markup:
    used = f": {share(check.tolerance_used)} of its tolerance" if check.tolerance_used > 1 else ""
    text = tag("div", tag("h3", str(check.subject), used), tag("pre", check.message))
    return tag("div", text, _figure(check.error_map or []), class_="finding")


def _figure(rows: Sequence[Sequence[float]]) -> Markup | None:
    if not rows or not rows[0]:
        return None
    over, cells = sum(ratio > 1 for row in rows for ratio in row), len(rows) * len(rows[0])
    words = f"Where the errors lie: {over:,} of {counted(cells, 'cell')} over the limit."
    size = {"width": 384, "height": max(32, min(256, 384 * len(rows) // len(rows[0])))}
    image = tag("img", src=picture.data_url(rows), alt=words, **size)
    legend = (tag("span", name, class_=f"swatch swatch-{n}") for n, name in enumerate(picture.LEGEND))
    return tag("figure", image, tag("figcaption", words, tag("div", legend)))


def _fold(title: str, count: str, lines: Iterable[object]) -> Markup:
    summary = tag("summary", tag("b", count), " ", title)
    return tag("details", summary, tag("ul", (tag("li", line) for line in lines)))


def _folds(groups: dict[str, list[Entry]]) -> list[Markup]:
    return [
        _fold(sentence, counted(len(entries), "check"), (_named(test, check) for test, check in entries))
        for sentence, entries in groups.items()
    ]


def _named(test: Outcome, check: Check) -> list[Markup]:
    return [tag("code", test.id), tag("span", " ", str(check.subject), class_="remark")]


def _test_fold(title: str, tests: Sequence[Outcome]) -> Markup:
    return _fold(title, counted(len(tests), "test"), (tag("code", test.id) for test in tests))


def _skipped_without_checks(report: Report) -> list[Markup]:
    skipped = [t for t in report.tests if t.status == "skipped" and not t.checks]
    return [_test_fold(why, tests) for why, tests in digest.group(skipped, lambda test: test.message).items()]


def _not_run(report: Report) -> Markup | None:
    tests = [test for test in report.tests if test.status == "not run"]
    return _test_fold("that the run stopped before.", tests) if tests else None


def _closest(entries: Sequence[Entry]) -> Markup | None:
    rows = [tag("tr", tag("td", meter(c.tolerance_used)), tag("td", _named(t, c))) for t, c in entries]
    return tag("table", rows) if rows else None


def _bluntest(entries: Sequence[Entry]) -> list[Markup]:
    rows = [
        tag("tr", tag("td", digest.relative_error(c.resolution)), tag("td", _named(t, c))) for t, c in entries
    ]
    return (
        [tag("p", "The least uniform relative error that would have failed."), tag("table", rows)]
        if rows
        else []
    )


def _never_tested(*parts: dict[str, list[Subject]]) -> list[Markup]:
    in_run, untouched = (
        [[tag("b", name), ": ", "; ".join(digest.gap_phrases(gaps))] for name, gaps in part.items()]
        for part in parts
    )
    blocks = [tag("ul", (tag("li", line) for line in in_run))] if in_run else []
    if untouched:
        blocks.append(
            _fold("with no check in this run.", counted(len(untouched), "registered operator"), untouched)
        )
    return blocks


def _run(report: Report) -> Markup:
    options = ", ".join(
        f"{name}={','.join(value) if isinstance(value, list | tuple) else value}"
        for name, value in report.options.items()
        if value or name == "seed"
    )
    facts: list[tuple[str, object]] = [("Started", f"{report.started}, for {report.duration:,.1f} s")]
    facts.append(("Options", options))
    facts += [(host.name, [tag("div", fact) for fact in digest.host_facts(host)]) for host in report.hosts]
    return tag("table", (tag("tr", tag("th", name, scope="row"), tag("td", value)) for name, value in facts))
