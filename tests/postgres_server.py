"""A throwaway PostgreSQL, and a PgBouncer in front of it, on loopback, as root too."""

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


def find_pgbouncer():
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Postgres:
    def __init__(self, directory):
        self._directory, self._data = directory, directory / "data"
        self._user = "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
        self.port = free_port()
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

    def restart_as(self, *, standby):
        """Restart as a hot standby, which is what a failover makes of the old writer, or not."""
        self.stop()
        signal_file = self._data / "standby.signal"
        signal_file.touch() if standby else signal_file.unlink()
        self.start()

    @contextlib.contextmanager
    def pgbouncer(self):
        """Yield the port of a PgBouncer in transaction mode, with two connections to the server."""
        port = free_port()
        (self._directory / "users").write_text(f'"tests" "{PASSWORD}"\n')
        (self._directory / "pgbouncer.ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={self.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = md5\nauth_file = users\npool_mode = transaction\ndefault_pool_size = 2\n"
            "log_connections = 0\nlog_disconnections = 0\n"
        )
        command = [find_pgbouncer(), "pgbouncer.ini"]
        with subprocess.Popen(
            command, cwd=self._directory, user=self._user, stderr=subprocess.PIPE, text=True
        ) as process:
            try:
                assert any("process up" in line for line in process.stderr)
                yield port
            finally:
                process.kill()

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
