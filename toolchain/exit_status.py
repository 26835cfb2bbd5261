"""Runs a tool for a process that reaps its own children, and says how the tool ended.

It is a script that needs only the standard library. Its standard input is a file with the request,
as a line of JSON, to which it adds the reply.
"""

import ctypes
import json
import os
import signal
import subprocess
import sys

_SET_PARENT_DEATH_SIGNAL = 1


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # or the tool could not wait for its own helpers
    prctl = ctypes.CDLL(None).prctl
    command, environment, folder = json.load(sys.stdin)
    try:
        done = subprocess.run(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            preexec_fn=lambda: prctl(_SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(signal.SIGKILL)),
        )
        reply = {"status": done.returncode}
    except OSError as error:
        reply = {"errno": error.errno or 0}
    os.write(sys.stdin.fileno(), json.dumps(reply).encode())


if __name__ == "__main__":
    main()
