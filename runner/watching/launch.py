"""Start the process in which a script is watched."""

import json
import subprocess
import sys
import tempfile
from dataclasses import asdict
from typing import Any

from runner.watching import script
from runner.watching.plan import Plan
from runner.watching.script import PACKAGE


def python_command(function: str) -> list[str]:
    """A new interpreter, with this one's options, that calls one of our functions however we were installed."""
    module, name = function.rsplit(".", 1)
    code = f"import sys; sys.path.insert(0, {str(PACKAGE.parent)!r}); import {module}; del sys.path[0]; "
    code += f"{module}.{name}()"
    given = sys.orig_argv[1 : sys.orig_argv.index("-m")] if sys.orig_argv[1:].count("-m") else []
    options = given if given[:1] and given[0].startswith("-") and "-c" not in given else []
    return [sys.executable, *options, "-c", code]


def command_for(plan: Plan) -> list[str]:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", prefix="hookrunner-", delete=False) as file:
        json.dump(asdict(plan), file)
    return [*python_command(f"{script.__name__}.main"), file.name]


def run_to_end(plan: Plan, **options: Any) -> int:
    """In a process of its own. If we are interrupted or terminated, it still gets to write its rows."""
    with subprocess.Popen(command_for(plan), cwd=plan.script.cwd, **options) as process:
        try:
            return process.wait()
        except BaseException:
            process.terminate()
            process.wait()
            raise
