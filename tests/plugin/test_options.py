"""Options, the configuration file, markers, the header, and silence in other suites."""

import json
from dataclasses import asdict

import pytest

from optest.plugin.options import Options, name_error
from optest.results.settings import settings

from .suite import Suite

SHOW_SETTINGS = """
    import dataclasses, json, pathlib
    from optest.results.settings import settings
    from kit import check

    def test_show():
        check()
        pathlib.Path(__file__).with_name("seen.json").write_text(json.dumps(dataclasses.asdict(settings)))
"""
TAGGED = """
    import unittest, pytest, optest

    class TestScale(unittest.TestCase):
        pass

    for check in ("output", "grad"):
        for place in ("cpu", "cuda"):
            for dtype in ("float32", "bfloat16"):
                def method(self): pass
                method.optest_tags = {"check": check, "place": place, "dtype": dtype}
                setattr(TestScale, f"test_{check}[{place}-{dtype}]", method)
    del method

    @pytest.mark.optest(place="cuda")
    def test_marked_by_hand(): pass

    def test_plain(): pass
"""


def seen(suite):
    return json.loads((suite.path / "seen.json").read_text())


def listed(run):
    return {line.rpartition("::")[2] for line in run.output.splitlines() if "::" in line}


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_suite_without_optest_gets_no_output_import_or_change(suite, workers):
    suite.write(
        test_other="""
        import os, sys

        def test_first(): pass

        def test_nothing_was_loaded():
            loaded = {name.partition(".")[0] for name in sys.modules}
            assert not loaded & {"numpy", "ml_dtypes", "hypothesis", "cupy", "optest_ops"}
            assert not loaded & {"jinja2", "msgspec"}
            assert "optest.report" not in sys.modules
            assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in os.environ
        """
    )
    run = suite.run(f"-n{workers}", report=False, XLA_PYTHON_CLIENT_PREALLOCATE=None)
    assert run.code == 0
    assert "optest" not in run.output.replace(str(suite.path), "")


def test_the_command_line_reaches_the_harness(suite):
    suite.write(test_show=SHOW_SETTINGS)
    (suite.path / "below").mkdir()
    flags = "places=cpu dtypes=float32,bfloat16 dtypes=int8 seed=7 fuzz=3 huge case-dir=cases"
    run = suite.run("..", *(f"--optest-{flag}" for flag in flags.split()), cwd=suite.path / "below")
    assert (
        seen(suite).items()
        >= {
            "places": ["cpu"],
            "dtypes": ["float32", "bfloat16", "int8"],
            "seed": 7,
            "fuzz": 3,
            "huge": True,
            "case_dir": str(suite.path / "below" / "cases"),
            "node_id": "test_show.py::test_show",
        }.items()
    )
    assert "optest: seed 7, fuzz 3, places cpu, dtypes float32,bfloat16,int8, huge" in run.output


@pytest.mark.parametrize("table", ["tool.pytest.ini_options", "tool.pytest"])
def test_pyproject_sets_options_and_the_command_line_wins(suite, table):
    if table == "tool.pytest" and pytest.version_tuple < (9,):
        pytest.skip("pytest reads [tool.pytest] from version 9 on.")
    suite.write(test_show=SHOW_SETTINGS)
    suite.configure(
        """
        optest_places = ["cpu"]
        optest_dtypes = ["float16", "float32"]
        optest_seed = 5
        optest_fuzz = 9
        optest_huge = true
        optest_isolate = false
        optest_timeout = 30
        optest_case_dir = "kept"
        optest_report = ["my reports/a.json", "my reports/a.html"]
        """,
        table,
    )
    assert suite.run("--optest-seed=0", report=False).code == 0
    wanted = {"places": ["cpu"], "dtypes": ["float16", "float32"], "seed": 0, "fuzz": 9, "huge": True}
    assert seen(suite).items() >= {**wanted, "case_dir": str(suite.path / "kept")}.items()
    assert sorted(path.name for path in (suite.path / "my reports").iterdir()) == ["a.html", "a.json"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--optest-fuzz=0", "--optest-fuzz: Give a whole number, 1 or more, not '0'."),
        ("--optest-seed=1.5", "--optest-seed: Give a whole number, 0 or more, not '1.5'."),
        ("-o optest_seed=x", "optest_seed: "),
        ("--optest-require=", "--optest-require: Give at least one name."),
        ("--optest-report=out.txt", "The name 'out.txt' must end in .json or .html"),
        ("--optest-report=kit.py/a.json", "No file can be written at 'kit.py/a.json'"),
        ("--optest-timeout=5", "--optest-timeout needs --optest-isolate"),
        ("-o optest_timeout=5", "optest_timeout needs optest_isolate = true"),
        ("--optest-isolate --optest-timeout=nan", "Give a number of seconds, 0 or more, not 'nan'."),
        ("--optest-sanitize=leaks", "Give one of memcheck, racecheck, initcheck, synccheck, not 'leaks'."),
        ("--optest-isolate --pdb", "--pdb cannot reach an isolated test."),
        ("--optest-isolate -n2 --dist=loadfile", "cannot work with --dist=loadfile"),
        ("--optest-places=cdua", "--optest-places: There is no place 'cdua'. Did you mean 'cuda'?"),
        ("--optest-places=cdua -n1", "--optest-places: There is no place 'cdua'. Did you mean 'cuda'?"),
    ],
)
def test_a_bad_option_is_refused_before_any_test_runs(suite, arguments, message):
    suite.write(test_show=SHOW_SETTINGS)
    run = suite.run(*arguments.split())
    assert (run.code, run.report) == (pytest.ExitCode.USAGE_ERROR, None)
    assert message in run.output
    assert not (suite.path / "seen.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (Options(dtypes=("bflot16",)), "There is no dtype 'bflot16'. Did you mean 'bfloat16'?"),
        (Options(require=("gpu",)), "--optest-require: There is no place or library 'gpu'."),
        (Options(places=("cpu",), require=("cuda",)), "cannot be met: add cuda to --optest-places."),
    ],
)
def test_names_are_checked(options, message):
    assert message in name_error(options)


def test_a_section_of_optests_own_is_refused(suite):
    suite.configure("fuzz = 100", "tool.optest")
    run = suite.run(xdist=False)
    assert run.code == pytest.ExitCode.USAGE_ERROR
    assert "optest does not read [tool.optest]" in run.output


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("--optest-dtypes=float16 test_a.py", 1),
        ("-o optest_dtypes=float16 test_a.py", 0),
        ("-o optest_dtypes=float16 -n1", 1),
    ],
)
def test_a_choice_that_matches_no_check_fails_the_run(tmp_path, arguments, code):
    suite = Suite(tmp_path, survey=False)
    timed = "import pytest\n@pytest.mark.optest_timeout(9)\ndef test_plain(): pass"
    single = "import pytest\n@pytest.mark.optest(dtype='float32')\ndef test_single(): pass"
    suite.write(test_a=timed, test_b=single)
    run = suite.run(*arguments.split())
    assert run.code == code
    assert (
        run.report["problems"] == ["No check matches --optest-dtypes=float16, so nothing was checked."] * code
    )
    assert run.report["warnings"] == ["The optest_timeout markers had no effect: they need --optest-isolate."]


def test_isolation_without_xdist_says_what_to_install(suite):
    assert "pip install pytest-xdist" in suite.run("--optest-isolate", xdist=False).output


def test_places_and_dtypes_deselect_tagged_tests(suite):
    suite.write(test_tagged=TAGGED)
    run = suite.run("--collect-only", "-q", "--optest-places=cpu", "--optest-dtypes=bfloat16")
    assert listed(run) == {"test_output[cpu-bfloat16]", "test_grad[cpu-bfloat16]", "test_plain"}
    assert "7 deselected" in run.last_line
    assert run.report is None


def test_markers_select_by_check_and_place(suite):
    suite.write(test_tagged=TAGGED)
    run = suite.run("--collect-only", "-q", "-m", "optest_grad and optest(place='cuda')", report=False)
    assert listed(run) == {"test_grad[cuda-float32]", "test_grad[cuda-bfloat16]"}


@pytest.mark.parametrize("workers", ["0", "2"])
def test_the_header_names_devices_and_versions_once(suite, workers):
    suite.write(
        test_vendor="""
        import kit, optest

        def absent():
            raise optest.Unsupported("It is not installed.")

        optest.register_place("npu", framework="numpy", devices=lambda: ["Acme 9", "Acme 9"])
        optest.register_place("dsp", framework="numpy", devices=lambda: 1 / 0)
        optest.register_library("fastnn", place="npu", version=lambda: (4, 2))
        optest.register_library("slownn", place="npu", version=absent)

        def test_check(): kit.check(place="npu")
        """
    )
    run = suite.run(f"-n{workers}", "--optest-places=npu,dsp")
    assert run.code == 0
    for fact in [
        "npu: 2 x Acme 9",
        "fastnn 4.2",
        "slownn: not found. It is not installed.",
        "dsp: not found",
    ]:
        assert run.output.count(fact) == 1
    assert run.output.index("Acme") < run.output.index("[100%]")
    (host,) = run.report["hosts"]
    assert host["devices"] == {"npu": ["Acme 9", "Acme 9"]}


def test_the_header_finds_a_gpu_through_the_suites_own_framework(suite):
    suite.write(
        torch="__version__ = '2.0'",
        test_torch="""
        import optest, torch
        from optest.frameworks.numpy_adapter import Adapter

        class Torch(Adapter):
            name, places = "torch", ("cpu", "cuda")

            def devices(self, place):
                return ["Acme 9"]

        optest.register_framework(Torch())

        def test_nothing(): pass
        """,
    )
    assert "cuda: Acme 9" in suite.run("--optest-places=cuda", xdist=False).output


def test_a_run_inside_a_run_leaves_the_settings_as_they_were(suite, monkeypatch):
    suite.write(test_inner_settings=SHOW_SETTINGS.replace("from kit import check", "def check(): pass"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    before = asdict(settings)
    arguments = [str(suite.path), "-q", "--import-mode=importlib", "--assert=plain", "--optest-seed=41"]
    assert pytest.main([*arguments, "-p", "optest.plugin", "-p", "no:faulthandler"]) == 0
    assert seen(suite)["seed"] == 41
    assert asdict(settings) == before
