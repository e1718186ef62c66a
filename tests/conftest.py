import gc
import os
import re
import secrets
from contextlib import contextmanager

import pytest

from perdure import Runtime
from tests.postgres import servers, switch
from tests.postgres.schemas import Schemas
from tests.support import App


def pytest_addoption(parser):
    parser.addoption("--postgres", action="store_true", help="Run every test on PostgreSQL in place of SQLite.")


def pytest_configure(config):
    config.addinivalue_line("markers", "sqlite_only: about SQLite's files or locks, and so left out by --postgres")
    gc.set_threshold(20_000)  # at the usual 700, collecting takes a twentieth of a worker's time


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test modules import lives until the end, so the garbage collector is spared going through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_generate_tests(metafunc):
    """A scenario runs on both databases. Its name, its docstring or its module's says that it is one."""
    test = metafunc.function
    labels = (test.__name__.removeprefix("test_"), test.__doc__ or "", metafunc.module.__doc__ or "")
    if any(re.match(r"[Ss]cenario[ _]\d", label) for label in labels) and not metafunc.config.option.postgres:
        metafunc.parametrize("database_kind", ["sqlite", "postgres"], indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.option.postgres:
        items[:] = [item for item in items if not item.get_closest_marker("sqlite_only")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if report.skipped and os.environ.get("PERDURE_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"PERDURE_NO_SKIPS is set. {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.skipped and os.environ.get("PERDURE_NO_SKIPS"):
        report.outcome, report.longrepr = "failed", f"PERDURE_NO_SKIPS is set. {report.longrepr[-1]}"
    return report


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """Sets aside what earlier tests imported, which the simulation would go through as it collects after each seed."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def installed():
    """Starts a server, or skips the test and says what is missing."""

    @contextmanager
    def start(kind, *args):
        try:
            server = kind(*args)
        except servers.Missing as missing:
            pytest.skip(str(missing))
        with server:
            yield server

    return start


@pytest.fixture(scope="session")
def postgres(installed):
    with installed(servers.SharedPostgres) as server:
        yield server


@pytest.fixture(scope="session")
def pooler(installed, postgres):
    with installed(servers.Pooler, postgres) as server:
        yield server


@pytest.fixture(scope="session")
def schemas(postgres, tmp_path_factory):
    return Schemas(postgres, tmp_path_factory.mktemp("schemas"))


@pytest.fixture
def schema():
    """The name of a schema that does not exist yet."""
    return f"t{secrets.token_hex(6)}"


@pytest.fixture
def ready_schema(schemas, schema):
    """As `schema`, but Perdure's tables are there already, which is much quicker than letting it make them."""
    with schemas.lend(schema):
        yield schema


@pytest.fixture(scope="session")
def pgvector(postgres):
    if not postgres.sql("SELECT 1 FROM pg_available_extensions WHERE name = 'vector'"):
        pytest.skip(f"the PostgreSQL in {postgres.programs} has no pgvector")


@pytest.fixture(autouse=True)
def database_kind(request):
    """Where a Runtime that is given no `database` keeps its runs, in this process and in those of `app`."""
    kind = getattr(request, "param", "postgres" if request.config.option.postgres else "sqlite")
    if kind == "sqlite":
        yield kind
        return
    postgres, schemas, workspace = map(request.getfixturevalue, ["postgres", "schemas", "workspace"])
    with schemas.lend(switch.schema_of(workspace)), pytest.MonkeyPatch.context() as patch:
        patch.setenv(switch.VARIABLE, postgres.url(lease=2))
        switch.switch(patch.setattr)
        yield kind


@pytest.fixture
def workspace(tmp_path):
    return tmp_path / "workspace"


@pytest.fixture
def rt(workspace):
    with Runtime(workspace, grace=0.5) as runtime:
        yield runtime


@pytest.fixture
def app(tmp_path):
    """Makes `App`s whose workspace is the one that `rt` opens, and ends their processes afterwards."""
    apps = []

    def make(source, **options):
        apps.append(App(tmp_path, source, **options))
        return apps[-1]

    yield make
    for made in apps:
        made.stop()
