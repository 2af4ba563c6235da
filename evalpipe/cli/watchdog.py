"""A second process that ends the command if the user's code stops Python from running anything.

Native code, such as a regular expression that backtracks, can hold the interpreter's lock for ever.
Then no timeout fires and no signal is handled. This file runs by itself, on the standard library.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable

GRACE_SECONDS = 5
_BEAT = b"\0"


def watch(timeout: float | None, is_stuck: Callable[[], bool]) -> None:
    """From now on, this process is killed if it is frozen after a signal, or past `timeout`."""
    if os.name != "posix":
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    command = [sys.executable, "-IS", __file__, str(os.getpid()), str(timeout or "inf")]
    subprocess.Popen(command, stdin=reading, stdout=subprocess.DEVNULL)
    os.close(reading)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)  # written to without the lock

    def beat() -> None:
        try:
            while True:
                if not is_stuck():
                    os.write(writing, _BEAT)
                time.sleep(0.5)
        except OSError:  # the watchdog is gone
            return

    threading.Thread(target=beat, name="evalpipe-heartbeat", daemon=True).start()


def _keep_watch(parent: int, timeout: float) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    silent_seconds = 0.0
    limit = timeout + GRACE_SECONDS
    while os.getppid() == parent:
        began = time.monotonic()
        is_ready = select.select([0], [], [], 1)[0]
        silent_seconds += min(time.monotonic() - began, 1)  # the clock runs on while suspended
        if is_ready:
            received = os.read(0, 4096)
            if not received:  # the command has ended
                return
            if signal.SIGINT in received or signal.SIGTERM in received:
                limit = GRACE_SECONDS
            if _BEAT in received:
                silent_seconds = 0
        if silent_seconds >= limit and os.getppid() == parent:
            os.kill(parent, signal.SIGKILL)
            print(
                "error: your code is stuck where it can't be interrupted, so the run was killed. "
                "Stored replies are kept. With execution.backend=loky only that row would fail.",
                file=sys.stderr,
            )
            return


if __name__ == "__main__":
    _keep_watch(int(sys.argv[1]), float(sys.argv[2]))
