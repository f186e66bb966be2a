"""Functions for a worker that start other processes."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def map_in_a_pool(method):
    with multiprocessing.get_context(method).Pool(1) as pool:
        result = pool.map(abs, [-1, -2])
        # Leaving the block terminates the pool's process, which is busy.
        pool.apply_async(time.sleep, (100,))
    return result


def fork_and_signal(number):
    if not (pid := os.fork()):
        try:
            time.sleep(10)
        finally:
            os._exit(0)
    os.kill(pid, number)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def fork_and_leave(status):
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return sys.exit(status) if status else "from the child"


def start_program(how, file, then):
    if how == "fork":
        if not (pid := os.fork()):
            time.sleep(100)
            os._exit(0)
    elif how == "orphan":
        script = "sleep 100 >/dev/null & echo $!"
        pid = int(subprocess.check_output(script, shell=True, start_new_session=True))
    else:
        options = {
            "session": {"start_new_session": True},
            "group": {"process_group": 0, "env": {}},
            "session and no environment": {"start_new_session": True, "env": {}},
        }
        program = subprocess.Popen(["/bin/sleep", "100"], **options[how])
        pid = program.pid
    Path(file).write_text(f"{pid}\n")
    if then == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(100)
