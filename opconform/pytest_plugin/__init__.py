"""The pytest entry point. It imports the runner only if a run uses opconform, or fails."""

import os
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from opconform.runner.options import FLAGS, split_outputs

_DRY_RUN_FLAGS = {
    *("-h", "--help", "-V", "--version", "--markers", "--cache-show"),
    *("--co", "--collect-only", "--collectonly", "--fixtures", "--funcargs", "--fixtures-per-test"),
    *("--setup-only", "--setuponly", "--setup-plan", "--setupplan"),
}
_STARTUP_FAILURES = (
    pytest.ExitCode.INTERNAL_ERROR,
    pytest.ExitCode.USAGE_ERROR,
    pytest.ExitCode.NO_TESTS_COLLECTED,
)
_INVALIDATE_MESSAGE = "invalidate"


class _SessionLauncher:
    """Creates the session on first use, and invalidates stale reports until then."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._arguments = [*map(str, config.invocation_params.args)]
        self._session: Any = None
        self._random_seed = int.from_bytes(os.urandom(4))
        self._has_invalidated = False
        self._has_startup_failure = False
        self.has_collection_error = False
        self._queued_messages: list[tuple[str, str]] = []
        self._lock = threading.RLock()
        config.add_cleanup(self._invalidate_after_failure)

    @property
    def is_dry_run(self) -> bool:
        return not _DRY_RUN_FLAGS.isdisjoint(self._arguments)

    @property
    def random_seed(self) -> int:
        """The value of the seed `random`, which is the same on all xdist workers."""
        return int(self._get_worker_input().get("opconform_random_seed", self._random_seed))

    @property
    def channel(self) -> Any:
        """On an xdist worker, the channel to the controller."""
        return self._get_worker_input().get("opconform_channel")

    def _get_worker_input(self) -> dict[str, Any]:
        return getattr(self._config, "workerinput", {})

    def list_settings_directories(self) -> list[Path]:
        """List the directories in which to search for settings.

        pytest's root directory comes last, because any outer pytest.ini moves it.
        """
        directory = self._config.invocation_params.dir
        arguments = getattr(self._config, "args", ())
        paths = [directory / str(argument).partition("::")[0] for argument in arguments]
        existing_paths = [os.path.normpath(path) for path in paths if os.path.exists(path)]  # noqa: PTH110
        common_ancestors = [Path(os.path.commonpath(existing_paths))] if existing_paths else []
        return [*common_ancestors, directory, getattr(self._config, "rootpath", directory)]

    def get_session(self) -> Any:
        with self._lock:
            if not self._session:
                from opconform.pytest_plugin.session import PytestSession

                self._session = PytestSession(self._config, self)
                self._config.pluginmanager.register(self._session, "opconform-session")
                for message in self._queued_messages:
                    self._session.receive_message(*message)
            return self._session

    def invalidate_reports(self) -> None:
        with self._lock:
            if self._has_invalidated or self.is_dry_run:
                return
            self._has_invalidated = True
            if self.channel:
                self.channel.send(_INVALIDATE_MESSAGE)
                return
            from opconform.runner.stale_reports import invalidate_before_parsing

            outputs, other_arguments = split_outputs(self._arguments, "--opconform-")
            invalidate_before_parsing(outputs, other_arguments, self.list_settings_directories())

    def _invalidate_after_failure(self) -> None:
        has_failed = sys.exception() or self._has_startup_failure or self.has_collection_error
        has_written = self._session and self._session.has_written_report
        if has_failed and not (has_written or self.channel):
            self.invalidate_reports()

    def _receive_message(self, worker: str, message: str) -> None:
        """Handle a `message` from an xdist `worker`. execnet calls this from its own threads."""
        with self._lock:
            if message == _INVALIDATE_MESSAGE:
                self.invalidate_reports()
            elif self._session:
                self._session.receive_message(worker, message)
            else:
                self._queued_messages.append((worker, message))

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, args: list[str]) -> None:
        self._arguments = [*map(str, args)]  # now with addopts
        # A worker has no `workerinput` yet.
        is_worker = "PYTEST_XDIST_WORKER" in os.environ
        if split_outputs(self._arguments, "--opconform-")[0] and not is_worker:
            self.invalidate_reports()

    def pytest_configure(self, config: pytest.Config) -> None:
        options = vars(config.option)
        if any(value for name, value in options.items() if name.startswith("opconform_")):
            self.get_session()

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["opconform_random_seed"] = self._random_seed
        channel = node.workerinput["opconform_channel"] = node.gateway.newchannel()
        channel.setcallback(partial(self._receive_message, node.gateway.id))

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self) -> None:
        """Create the session if a worker uses opconform. The controller itself collects nothing."""
        if self._queued_messages:
            self.get_session()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self.has_collection_error |= report.failed

    def pytest_sessionfinish(self, exitstatus: int) -> None:
        self._has_startup_failure = exitstatus in _STARTUP_FAILURES


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # This is the earliest hook: an invalid option ends pytest before any other.
    config = pluginmanager.get_plugin("pytestconfig")
    assert isinstance(config, pytest.Config)
    pluginmanager.register(_SessionLauncher(config), "opconform-launcher")
    group = parser.getgroup("opconform")
    group.addoption(
        "--opconform-target",
        action="append",
        metavar="TARGET",
        help="A target to check. Repeatable. [reference]",
    )
    for flag in FLAGS:
        keywords: dict[str, Any] = {"action": "store_true", "default": None}
        if flag.parse:
            keywords = {"action": "append" if flag.repeatable else "store", "metavar": flag.metavar}
        group.addoption(f"--opconform-{flag.name}", help=flag.help, **keywords)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "opconform(*globs): one test for each matching rule")
    config.addinivalue_line("markers", "opconform_operators: made by opconform.operator_tests")


@pytest.hookimpl(tryfirst=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if any(map(metafunc.definition.get_closest_marker, ("opconform", "opconform_operators"))):
        try:
            session = _get_session(metafunc.config)
        except pytest.UsageError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        session.parametrize(metafunc)
    elif "opconform_rule" in metafunc.fixturenames:
        markers = ", ".join(marker.name for marker in metafunc.definition.iter_markers())
        pytest.fail(
            f"opconform: {metafunc.definition.name} uses the fixture opconform_rule, so it needs "
            f"@pytest.mark.opconform(GLOB); its markers are: {markers or 'none'}",
            pytrace=False,
        )


@pytest.fixture
def opconform_rule(request: pytest.FixtureRequest) -> Any:
    """A function that runs this test's rule on its target, or checks its operator."""
    return lambda: _get_session(request.config).check_task(request.node, *request.param)


def _get_session(config: pytest.Config) -> Any:
    launcher = config.pluginmanager.get_plugin("opconform-launcher")
    assert isinstance(launcher, _SessionLauncher)
    return launcher.get_session()
