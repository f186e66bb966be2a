"""A throwaway PostgreSQL on loopback, as root too."""

import contextlib
import glob
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

PASSWORD = "hunter2-secret"


def find_programs():
    """Return the directory that holds `initdb`, if there is one."""
    found = shutil.which("initdb") or max(
        glob.glob("/usr/lib/postgresql/*/bin/initdb"), default=None
    )
    return found and Path(found).resolve().parent


class Postgres:
    def __init__(self, directory):
        self._directory, self._data = directory, directory / "data"
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        (directory / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(directory, self._user)
        self._run(
            "initdb", "--no-sync", "-U", "tests", "-A", "md5", "--pwfile", "password", "-E", "UTF8"
        )

    def url(self, driver="psycopg"):
        return f"postgresql+{driver}://tests:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync=off"
        self._run("pg_ctl", "start", "--wait", "--log", "log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode", "fast")

    @contextlib.contextmanager
    def frozen(self):
        """Stop the server and its backends, so that they accept and never answer."""
        main = int((self._data / "postmaster.pid").read_text().split()[0])
        os.kill(main, signal.SIGSTOP)
        children = subprocess.check_output(["pgrep", "-P", str(main)]).split()
        processes = [main, *map(int, children)]
        try:
            _signal_all(processes, signal.SIGSTOP)
            yield
        finally:
            _signal_all(processes, signal.SIGCONT)

    def _run(self, program, *args):
        command = [find_programs() / program, "-D", self._data, *args]
        subprocess.run(
            command, cwd=self._directory, user=self._user, check=True, capture_output=True
        )


def _signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.kill(process, number)


@contextlib.contextmanager
def running_postgres():
    with tempfile.TemporaryDirectory() as directory:
        server = Postgres(Path(directory))
        server.start()
        try:
            yield server
        finally:
            server.stop()
