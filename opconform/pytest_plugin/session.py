"""Rules as pytest tests. Under xdist, each result is sent to the controller in a test report."""

from collections.abc import Generator
from contextlib import ExitStack, suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from time import time
from typing import Any, Protocol

import msgspec
import pytest

from opconform.adapters.operator_selection import OperatorSelection
from opconform.pytest_plugin.background_run import BackgroundRun
from opconform.pytest_plugin.collection import (
    check_settings_file,
    find_uncollected_glob,
    get_marker_globs,
)
from opconform.pytest_plugin.result_collector import (
    CollectionSummary,
    ResultCollector,
    RunUpdate,
    create_error_update,
)
from opconform.reports.autosave import autosave_results
from opconform.reports.discards import format_case_counts, summarize_discards
from opconform.reports.errors import UsageError
from opconform.reports.formatting import escape_line, format_count, format_names, format_target
from opconform.reports.model import Result
from opconform.reports.render.terminal import (
    describe_failing_results,
    format_constraints,
    format_failure_count,
)
from opconform.runner.corpus_directory import apply_default_corpus
from opconform.runner.options import FLAGS, parse_options
from opconform.runner.run_files import ListLoadedFiles, describe_inputs
from opconform.runner.session import Session
from opconform.runner.settings_file import (
    apply_settings,
    find_project_root,
    find_settings_file,
    read_operator_settings,
)
from opconform.runner.signals import interrupt_on_termination
from opconform.runner.target_pool import Task

_UPDATE_KEY = pytest.StashKey[str]()
_MIN_OPERATOR_SECONDS = 3.0


class LauncherProtocol(Protocol):
    """The part of the plugin that exists before the session does."""

    has_collection_error: bool

    @property
    def is_dry_run(self) -> bool: ...
    @property
    def random_seed(self) -> int: ...
    @property
    def channel(self) -> Any: ...
    def list_settings_directories(self) -> list[Path]: ...
    def invalidate_reports(self) -> None: ...


class PytestSession:
    def __init__(self, config: pytest.Config, launcher: LauncherProtocol) -> None:
        raw_options = {flag.field: config.getoption(f"opconform_{flag.field}") for flag in FLAGS}
        self._launcher, self._channel = launcher, launcher.channel
        self._is_worker = hasattr(config, "workerinput")
        self._process_count = getattr(config, "workerinput", {}).get("workercount", 1)
        self._has_opconform_options = any(raw_options.values()) or bool(
            config.getoption("opconform_target")
        )
        try:
            self._settings_file = find_settings_file(launcher.list_settings_directories())
            self._settings_directory = (
                self._settings_file.parent if self._settings_file else config.rootpath
            )
            self._session = self._create_session(config, raw_options)
        except (ValueError, UsageError) as error:
            raise pytest.UsageError(f"opconform: {escape_line(str(error))}") from None
        self._start_time = self._session.start_time
        self._run_cleanup = ExitStack()
        # Cleanups run in reverse order, so the handlers stay until the workers have ended.
        signals = ExitStack()
        signals.enter_context(interrupt_on_termination())
        for cleanup in (signals.close, self._session.__exit__, self._run_cleanup.close):
            config.add_cleanup(cleanup)
        self._collector = ResultCollector(self._session)
        self._results: list[Result] = []
        self._error_message = self._lost_worker_message = ""
        self._load_errors: dict[str, str] = {}
        self._tests: dict[str, tuple[str, str]] = {}
        self._collected_tasks: list[str] = []
        self._has_markers = False
        self._background_run: BackgroundRun | None = None
        self.has_written_report = False
        if self._channel:
            self._run_cleanup.enter_context(
                autosave_results(self._session.get_partial_results, self._send_partial_results)
            )
        elif self._session.options.outputs:
            get_results = partial(self._collector.get_results, include_partial=True)
            self._run_cleanup.enter_context(
                autosave_results(get_results, self._session.save_partial_report)
            )

    def _create_session(self, config: pytest.Config, raw_options: dict[str, Any]) -> Session:
        if self._is_worker:
            raw_options = raw_options | {"jobs": raw_options["jobs"] or 1}
        specs = config.getoption("opconform_target") or []
        targets, configured_options = apply_settings(specs, raw_options, self._settings_directory)
        directories = (
            [self._settings_directory]
            if self._settings_file
            else self._launcher.list_settings_directories()
        )
        project_root = find_project_root(directories, config.invocation_params.dir)
        configured_options = apply_default_corpus(configured_options, project_root)
        if configured_options["seed"] == "random":
            configured_options = configured_options | {"seed": self._launcher.random_seed}
        inputs = [str(path) for path in (self._settings_file, config.inipath) if path]
        options = parse_options(configured_options, "--opconform-")
        session = Session(targets, options, inputs, prepare_outputs=False)
        if junit_file := config.getoption("xmlpath", None):
            session.guard.protect_inputs({junit_file: "the file of --junitxml"})
        if not self._is_worker:  # a worker writes nothing, and may lack the directories
            session.guard.check_destinations()
        return session

    def receive_message(self, worker: str, message: str) -> None:
        self._collector.receive_update(worker, message)

    def _send_partial_results(self, results: list[Result]) -> None:
        with suppress(OSError):  # the controller has exited
            self._channel.send(str(RunUpdate(list(self._session.pool.targets.values()), results)))

    def parametrize(self, metafunc: pytest.Metafunc) -> None:
        self._has_markers = True
        try:
            check_settings_file(metafunc.definition.path, self._settings_file)
            if marker := metafunc.definition.get_closest_marker("opconform_operators"):
                tasks = self._add_operators(marker.args[0], metafunc.config)
                ids = [name for _, name in tasks]
            else:
                globs = get_marker_globs(metafunc.definition)
                tasks = [
                    (spec, rule_id)
                    for spec, rule_id in self._session.list_target_tasks()
                    if any(fnmatchcase(rule_id, glob) for glob in globs)
                ]
                ids = [*map("-".join, tasks)]
        except UsageError as error:
            message = f"opconform: {escape_line(str(error))}"
            raise pytest.fail.Exception(message, pytrace=False) from None
        self._collected_tasks += [name for _, name in tasks]
        metafunc.parametrize("opconform_rule", tasks, indirect=True, ids=ids)

    def _add_operators(self, selection: OperatorSelection, config: pytest.Config) -> list[Task]:
        inputs = describe_inputs(selection.input_names)
        self._session.guard.protect_inputs(inputs)
        # The import may be killed. With a filter, it is not yet known that any operator will run.
        if not (config.option.keyword or config.option.markexpr):
            self._launcher.invalidate_reports()
        return self._session.add_operators(
            selection, read_operator_settings(self._settings_directory)
        )

    def check_task(self, item: pytest.Item, spec: str, name: str) -> None:
        """Run the rule or operator `name` on `spec`, and set the outcome of the test `item`."""
        session = self._session
        if spec not in self._load_errors:
            try:
                results = self._run_task(spec, name)
                update = RunUpdate([session.pool.targets[spec]] if results else [], results)
            except UsageError as error:
                self._load_errors[spec] = str(error)
        if session.interrupted:
            raise KeyboardInterrupt
        if reason := self._load_errors.get(spec):
            update = create_error_update(session, spec, name, reason)
        if not update.results:
            pytest.skip("other shards have all of its cases")
        (target,), results = update.targets, update.results
        item.stash[_UPDATE_KEY] = str(update)
        accepted_status = "failed" if session.options.update_baseline else None
        if failing_results := [
            result for result in results if result.is_failing and result.status != accepted_status
        ]:
            pytest.fail(describe_failing_results(failing_results, target), pytrace=False)
        if all(result.status == "unsupported" or result.is_deferred for result in results):
            pytest.skip(escape_line(results[0].reason))
        if failures := [failure for result in results for failure in result.failures]:
            pytest.xfail(format_failure_count(failures, "known failure"))

    def _run_task(self, spec: str, name: str) -> list[Result]:
        if self._is_worker:  # it does not know in advance which tests it will run
            self._allot_time(is_operator=spec in self._session.pool.selections)
            return self._session.run_tasks([(spec, name)])
        if not self._background_run:
            self._background_run = BackgroundRun(
                self._session, [*dict.fromkeys(self._tests.values())]
            )
            self._run_cleanup.callback(self._background_run.close)
        return self._background_run.wait_for_results(spec, name)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(
        self, config: pytest.Config, items: list[pytest.Item]
    ) -> None:
        # A suite that --opconform-rule leaves empty would show as a skipped test, whose parameter
        # is pytest's placeholder and not a task.
        items[:] = [item for item in items if isinstance(_get_parameter(item), tuple | None)]

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            if task := _get_parameter(item):
                self._tests[item.nodeid] = task
        if self._tests or self._has_opconform_options:
            self._launcher.invalidate_reports()
        message = str(self._summarize_collection(session))
        if self._channel:
            self._channel.send(message)
        else:
            self.receive_message("", message)

    def _allot_time(self, is_operator: bool) -> None:
        """Give the next test of this xdist worker an equal share of the time limit."""
        session = self._session
        if not (time_limit := session.options.time):
            return
        seconds = time_limit * min(self._process_count / len(self._tests), 1)
        session.start_time = time()
        if is_operator:
            seconds = max(seconds, _MIN_OPERATOR_SECONDS)
            # The share ends with the run, even if that is already in the past.
            session.start_time = min(time(), self._start_time + time_limit - seconds)
        session.settings = msgspec.structs.replace(session.settings, time_limit=seconds)

    def _summarize_collection(self, pytest_session: pytest.Session) -> RunUpdate:
        session, option = self._session, pytest_session.config.option
        if session.guard.has_hard_link:
            test_files = {str(item.path) for item in pytest_session.items}
            with suppress(UsageError):  # the guard keeps the conflict
                session.guard.protect_inputs(
                    describe_inputs([*test_files, *ListLoadedFiles().run()])
                )
        rule_ids = {task for _, task in self._tests.values() if ":" not in task}
        has_operators = any(":" in task for _, task in self._tests.values())
        if not has_operators:  # loaded during collection, and then deselected
            session.pool.targets = {
                spec: target
                for spec, target in session.pool.targets.items()
                if spec not in session.pool.selections
            }
        selection = list(session.options.rule)
        if session.options.shard[1] > 1:
            # Shards that select different tests must not merge into a complete run.
            if rule_ids and rule_ids != {rule_id for _, rule_id in session.list_target_tasks()}:
                selection = sorted(rule_ids)
            if has_operators:
                selection += [f"-k {option.keyword}"] if option.keyword else []
                selection += [f"--deselect {node_id}" for node_id in option.deselect or ()]
        error_message = ""
        if self._launcher.has_collection_error:
            error_message = "the run is incomplete, because of errors during collection"
        elif self._has_markers and not self._collected_tasks:
            error_message = (
                "no rule was run: no marker matches a selected rule, or the shard is empty"
            )
        elif glob := find_uncollected_glob(option.opconform_rule or (), self._collected_tasks):
            error_message = f"no rule was run for {glob!r}: no collected test has a matching marker"
        summary = CollectionSummary(
            selection,
            session.operators.warnings,
            session.operators.history.records,
            session.guard.conflict,
            error_message,
        )
        return RunUpdate(list(session.pool.targets.values()), tests=self._tests, collection=summary)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error:
            self._lost_worker_message = (
                f"the pytest worker {node.gateway.id} was lost before its rules finished"
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if call.when == "call" and _UPDATE_KEY in item.stash:
            vars(report)["opconform"] = item.stash[_UPDATE_KEY]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not self._is_worker:
            self._collector.record_test_report(report)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        self._session.interrupted |= excinfo.type is KeyboardInterrupt  # -x raises a subclass

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self._run_cleanup.close()
        if self._is_worker or self._launcher.is_dry_run:
            return
        self._error_message = self._write_report()
        if self._has_opconform_options and not self._results and exitstatus == pytest.ExitCode.OK:
            self._error_message = (
                "no rule was run: collect them with `--pyargs opconform.conformance`, "
                "and check that -k and the shard leave some"
            )
        if self._error_message and not self.has_written_report:
            self._launcher.invalidate_reports()
        if self._error_message and exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _write_report(self) -> str:
        """Write the report, and return the reason to fail a run whose tests passed, if any."""
        session, collector = self._session, self._collector
        if self._lost_worker_message and not session.interrupted:
            collector.fail_unfinished_tests(self._lost_worker_message)
        results = self._results = collector.get_results(include_partial=session.interrupted)
        error_message = collector.error_message
        if not (session.interrupted or any(result.is_failing for result in results)):
            if unchecked_tests := collector.list_unchecked_tests():
                error_message = (
                    error_message or f"no result came from {format_names(unchecked_tests, 3)}"
                )
            # The report must not pass if the run checked less than was asked.
            session.interrupted = bool(results and error_message)
        try:
            if results or session.interrupted:
                report = session.write_final_report(results)
                self.has_written_report = True
                if results and report.unchecked_targets:
                    return f"no rule could run on {', '.join(report.unchecked_targets)}"
        except UsageError as error:
            return str(error)
        return error_message

    # pytest exports the class only from version 8.4.
    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        write_line, results = terminalreporter.write_line, self._results
        if results:
            write_line(
                f"opconform: {format_case_counts(results)}, seed {self._session.options.seed}"
            )
        for target in self._session.pool.list_report_targets():
            if results and target.libraries:
                write_line(f"opconform: {format_target(target)}")
        if terminalreporter.verbosity > 0:
            for constraint_line in format_constraints(results):
                write_line(constraint_line.plain)
        for line in summarize_discards(results, verbose=terminalreporter.verbosity > 0):
            write_line(f"opconform: {escape_line(line)}")
        for result in results:
            if intermittent := [failure for failure in result.failures if failure.intermittent]:
                count = format_count(len(intermittent), "intermittent failure")
                write_line(escape_line(f"opconform: {result.title} on {result.target}: {count}"))
        for warning in self._session.operators.warnings:
            write_line(f"opconform: warning: {escape_line(warning)}", yellow=True)
        if self._error_message:
            write_line(f"opconform: {escape_line(self._error_message)}", red=True)


def _get_parameter(item: pytest.Item) -> Any:
    return item.callspec.params.get("opconform_rule") if hasattr(item, "callspec") else None
