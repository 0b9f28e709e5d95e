"""Running the installed `kronos-rt` as a user does."""

import subprocess
import sys


def run_command(*arguments, input="", status=0):
    """Run `kronos-rt` in a new process, check its exit status, and return the finished process."""
    command = [sys.executable, "-m", "kronos_rt", *map(str, arguments)]
    process = subprocess.run(command, input=input, capture_output=True, text=True)
    assert process.returncode == status, process.stderr
    return process
