"""One guest for each cgroup layout, shared by all the tests of that layout."""

from pathlib import Path

import pytest
from host import Host
from machine import KERNEL_FLAGS


def pytest_addoption(parser):
    parser.addoption("--image", type=Path, help="the folder that build-image made")
    parser.addoption("--payload", type=Path, help="the disk that build-payload made")
    parser.addoption("--layout", action="append", choices=list(KERNEL_FLAGS))


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(layout): one layout is enough for this test")


def pytest_collection_modifyitems(items):
    def is_wanted(item):
        marker = item.get_closest_marker("only_on")
        return marker is None or item.callspec.params["guest"] in marker.args

    items[:] = filter(is_wanted, items)


def pytest_generate_tests(metafunc):
    layouts = metafunc.config.getoption("layout")
    groups = [pytest.param(layout, marks=pytest.mark.xdist_group(layout)) for layout in layouts]
    metafunc.parametrize("guest", groups, indirect=True, scope="session")


@pytest.fixture(scope="session")
def guest(request, tmp_path_factory):
    option = request.config.getoption
    guest = Host(option("image"), option("payload"), tmp_path_factory.mktemp(request.param), request.param)
    yield guest
    guest.close()


@pytest.fixture
def host(guest, request):
    """The guest with no allocation, and the agent running with the test module's SETTINGS."""
    guest.prepare(request.module.SETTINGS)
    return guest


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if report.failed and (guest := item.funcargs.get("guest")):
        report.sections.append(("the guest's logs", guest.logs()))


def pytest_unconfigure(config):
    if not hasattr(config, "workerinput"):
        stats = config.pluginmanager.get_plugin("terminalreporter").stats
        passed, failed, errors = (len(stats.get(outcome, [])) for outcome in ("passed", "failed", "error"))
        print(f"{passed} passed, {failed + errors} failed")
