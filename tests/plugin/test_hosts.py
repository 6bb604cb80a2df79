"""Workers behind socket gateways on loopback, as on other hosts."""

import subprocess
import sys
from contextlib import contextmanager

from .suite import Suite

# execnet's own server, for one connection, on a port that the system chooses.
SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver
socketserver.execmodel = get_execmodel("thread")
listener = socketserver.bind_and_listen("127.0.0.1:0", socketserver.execmodel)
print(listener.getsockname()[1], flush=True)
socketserver.startserver(listener)
"""
TESTS = """
    import os, zlib
    import optest, pytest
    from optest.results.settings import settings
    from kit import check

    optest.register_place("npu", framework="numpy", devices=lambda: [os.environ.get("CARD", "Local")])

    @pytest.mark.parametrize("number", range(8))
    def test_data(number):
        drawn = zlib.crc32(f"{settings.seed} {settings.node_id}".encode()) / 2**32
        check(place="npu", tolerance_used=drawn, status="failed" if number == 5 else "passed")

    def test_crash():
        os.abort()
"""


@contextmanager
def host(folder, card):
    """A server with a checkout and an environment of its own. Gives its gateway's address."""
    folder.mkdir()
    checkout = Suite(folder)
    checkout.write(test_remote=TESTS)
    environment = checkout.environment(CARD=card)
    command = [sys.executable, "-c", SERVER]
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"socket=127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def verdicts(run):
    return {name: (test["status"], test["checks"]) for name, test in run.tests.items()}


def test_two_hosts_give_the_verdicts_of_one_and_survive_a_crash(suite, tmp_path_factory):
    suite.write(test_remote=TESTS)
    # Only the controller has this variable.
    options = {"PYTEST_ADDOPTS": "--optest-seed=9 --optest-isolate --optest-places=npu --optest-require=npu"}
    alone = suite.run(**options)
    folder = tmp_path_factory.mktemp("hosts")
    with host(folder / "a", "Acme 1") as first, host(folder / "b", "Acme 2") as second:
        proxies = f"--px=id=a//{first}//execmodel=thread", f"--px=id=b//{second}//execmodel=thread"
        spread = suite.run("-d", *proxies, "--tx=2*popen//via=a", "--tx=popen//via=b", **options)
    assert "2 failed, 7 passed" in spread.last_line
    assert verdicts(spread) == verdicts(alone)
    assert sorted(entry["devices"]["npu"] for entry in spread.report["hosts"]) == [["Acme 1"], ["Acme 2"]]
    assert spread.report["problems"] == []
    assert "crashed its worker, or hung" in spread.tests["test_crash"]["message"]
