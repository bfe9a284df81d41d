"""Start a run, or continue one."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

from runner.errors import RunnerError
from runner.experiment import job
from runner.experiment.compose import Composed, compose
from runner.experiment.loop import Report
from runner.trace import folder, stored
from runner.trace.folder import Folder


def run(overrides: Sequence[str] = (), *, config_dir: str | os.PathLike[str] | None = None) -> job.Run:
    """What `python -m runner OVERRIDES` does, from Python.

    run = runner.run(["model=convnet", "hooks=full"])
    runner.load(run.path), run.model, run.metrics
    """
    lines = shlex.split(overrides) if isinstance(overrides, str) else [str(line) for line in overrides]
    return start(compose(lines, None if config_dir is None else os.fspath(config_dir)))


def start(composed: Composed, report: Report | None = None) -> job.Run:
    config_dir = composed.config_dir and os.path.abspath(composed.config_dir)
    record = {"config": composed.config, "overrides": composed.overrides, "config_dir": config_dir}

    def claim() -> Folder:
        path = Path(composed.run_dir).expanduser()
        if not composed.run_dir:
            claimed = Folder.create_beside(folder.dated_path(), record)
        else:
            claimed = Folder.reopen(path) if _is_requeued(path, composed) else Folder.create(path, record)
        claimed.point_latest()
        return claimed

    return job.execute(composed.config, claim, report)


def resume(stopped: stored.Run, report: Report | None = None) -> job.Run:
    return job.execute(config_of(stopped), lambda: Folder.reopen(stopped.path), report, keep=True)


def config_of(found: stored.Run) -> dict[str, object]:
    if not found.config:
        raise RunnerError(
            f"{found.path} was made by runner.attach in a loop of your own, so it cannot be rerun from here. "
            "Change your script and run it again."
        )
    return found.config


def _is_requeued(path: Path, composed: Composed) -> bool:
    """Slurm restarts a pre-empted job with the same id and the same command."""
    slurm_job = os.environ.get("SLURM_JOB_ID")
    if not slurm_job or not (path / folder.RUN_FILE).exists():
        return False
    found = stored.open_run(path)
    same = found.record.get("slurm_job") == slurm_job and found.config == composed.config
    return same and (found.status != "finished" or "SLURM_RESTART_COUNT" in os.environ)
