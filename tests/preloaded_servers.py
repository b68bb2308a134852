"""Forks the servers of targets and backends from a template process that has done the imports.

PyTorch and its compiler take 5 s to import, in each of about 70 runs. This applies to runs in the
process of a test. A run in a subprocess, and every run of `make soak`, starts a new interpreter.
"""

import functools
import gc
import importlib
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection

from paths import ROOT

from opconform.fuzz.workers.child_process import run_fork_server
from opconform.fuzz.workers.fork_server import build_server_environment, start_server_process
from opconform.fuzz.workers.forked import build_command
from opconform.fuzz.workers.huge_pages import collapse_heap

COMMON_MODULES = ("ml_dtypes", "opconform.conformance.ops.task")
MODULES_BY_FACTORY = {
    "ResolvedTarget": ("opconform.adapters.reference", "opconform.runner.rule_registry"),
    "AdapterBackendFactory": COMMON_MODULES,
    "TorchBackendFactory": (
        *COMMON_MODULES,
        "opconform.adapters.torch.ops.loader",
        "torch._dynamo",
        "functorch.compile",
    ),
}
# A process reads these variables only at its start, so each set of values needs a template.
START_VARIABLE_PREFIXES = ("PYTHON", "LD_", "MALLOC_", "GLIBC_")
POLL_SECONDS = 0.005


class TemplateProcess:
    """The handle on a process that runs `serve_template`. It exits with this process."""

    def __init__(self, modules, start_variables):
        self.lock = threading.Lock()
        self.socket, template_socket = socket.socketpair()
        with template_socket:
            self.process = subprocess.Popen(
                build_command(__name__, "serve_template", template_socket.fileno()),
                pass_fds=[template_socket.fileno()],
                stdin=subprocess.DEVNULL,
                cwd=ROOT,
                env=os.environ | dict(start_variables),
            )
        self.connection = Connection(os.dup(self.socket.fileno()))
        self.connection.send(modules)

    def fork_server(self, environment, descriptors):
        """Start a server, and return its pid."""
        with self.lock:
            self.connection.send((environment, os.getcwd(), sys.path))  # noqa: PTH109
            socket.send_fds(self.socket, [b"F"], descriptors)
            return self.connection.recv()

    def poll_server(self, pid):
        """Return the exit code of the server `pid`, or None if it is running."""
        with self.lock:
            self.connection.send(pid)
            return self.connection.recv()


class ServerProcess:
    """The part of `subprocess.Popen` that `ForkServer` uses."""

    def __init__(self, template, pid):
        self.template, self.pid, self.returncode = template, pid, None

    def wait(self, timeout=float("inf")):
        deadline = time.monotonic() + timeout
        while self.returncode is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("fork server", timeout)
            time.sleep(POLL_SECONDS)
            self.returncode = self.template.poll_server(self.pid)
        return self.returncode


get_template = functools.cache(TemplateProcess)


def start_preloaded_server(factory, descriptors, log):
    """Do what `start_server_process` does."""
    if not (modules := MODULES_BY_FACTORY.get(type(factory).__name__)):
        return start_server_process(factory, descriptors, log)
    environment = build_server_environment(factory)
    start_variables = frozenset(
        item for item in environment.items() if item[0].startswith(START_VARIABLE_PREFIXES)
    )
    template = get_template(modules, start_variables)
    return ServerProcess(template, template.fork_server(environment, [*descriptors, log.fileno()]))


def serve_template(descriptor):
    connection, descriptor_socket = Connection(descriptor), socket.socket(fileno=os.dup(descriptor))
    gc.disable()
    for name in connection.recv():
        importlib.import_module(name)
    gc.freeze()
    gc.enable()
    collapse_heap()
    while True:
        try:
            request = connection.recv()
        except EOFError:
            os._exit(0)
        if isinstance(request, int):
            pid, status = os.waitpid(request, os.WNOHANG)
            connection.send(os.waitstatus_to_exitcode(status) if pid else None)
            continue
        descriptors = socket.recv_fds(descriptor_socket, 1, 3)[1]
        if not (pid := os.fork()):
            connection.close()
            descriptor_socket.close()
            run_server(*request, *descriptors)
        for server_descriptor in descriptors:
            os.close(server_descriptor)
        connection.send(pid)


def run_server(environment, directory, path, control_descriptor, parent_death_pipe, log):
    """Give this fork the state of a new server process, and run the server."""
    try:
        os.setsid()
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.close(log)
        os.environ.clear()
        os.environ.update(environment)
        os.chdir(directory)
        sys.path[:] = path
        sys.path_importer_cache.clear()
        run_fork_server(control_descriptor, parent_death_pipe)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)
