"""Build another commit with a job's own steps, as a base does and as `bisect` does."""

import contextlib
import tempfile
from collections.abc import Callable
from pathlib import Path

from kernelproof.config.job import Job, Step
from kernelproof.jobs.output import Log
from kernelproof.jobs.schedule import Schedule
from kernelproof.jobs.steps import StepResult
from kernelproof.jobs.workspace import Workspace
from kernelproof.jobs.worktree import Worktree
from kernelproof.plan.setting import Setting

OpenLog = Callable[[Step], contextlib.AbstractContextManager[Log]]


class OtherCommit:
    """The job in a worktree. Its file, rules and chips stay those of the user's checkout."""

    def __init__(
        self,
        job: Job,
        plan: Schedule,
        setting: Setting,
        worktree: Worktree,
        *,
        open_log: OpenLog,
        is_cancelled: Callable[[], bool],
        is_scrubbed: bool,
    ) -> None:
        self._plan, self._open_log = plan, open_log
        scratch = Path(tempfile.mkdtemp(dir=worktree.path.parent))  # It goes with the worktree.
        self.workspace = Workspace(
            job, setting, scratch, is_cancelled=is_cancelled, is_scrubbed=is_scrubbed, worktree=worktree
        )
        self.workspace.root.mkdir(parents=True, exist_ok=True)  # The job's folder may be newer than this commit.
        self._results: dict[str, StepResult] = {}

    def prepare(self, step: Step) -> tuple[Step, StepResult] | None:
        """Perform what a step needs, unless that is done already. Returns the first step that fails, if one does."""
        for needed in self._plan.prerequisites(step):
            if needed.name not in self._results:
                with self._open_log(needed) as log:
                    self._results[needed.name] = self.workspace.perform(needed, log)
            if not self._results[needed.name].passed:
                return needed, self._results[needed.name]
        return None

    def clean_up(self, is_cancelled: Callable[[], bool]) -> None:
        """Run the job's `cleanup` here."""
        self.workspace.is_cancelled = is_cancelled
        for step in self._plan.cleanup:
            with self._open_log(step) as log:
                self.workspace.perform(step, log)
