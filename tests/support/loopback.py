"""Short programs that drive real Ray nodes on loopback."""

import json
import subprocess
import sys
import textwrap

from benchmarks.harness.nodes import loopback_variables
from tests.support.command import environment, started


def cluster_environment(home):
    return environment(home) | loopback_variables(home)


def drive(env, program):
    """Run a driver, and return the JSON that it prints last."""
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with started(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1])
