"""Runs the small programs of tests/programs, for what needs a process of its own."""

import os
import pathlib
import subprocess
import sys

PROGRAMS = pathlib.Path(__file__).with_name("programs")


def start(*arguments, **environment):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    """The output of a process that must end, and end so. The limit only catches a deadlock."""
    with process:
        try:
            output, errors = process.communicate(timeout=400)
        finally:
            process.kill()
    assert process.returncode == status, output + errors
    return output


def run(program, *arguments, status=0, **environment):
    return finish(start(PROGRAMS / program, *arguments, **environment), status)
