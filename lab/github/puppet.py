"""Runners that live inside the simulator, for load and fault tests."""

import asyncio
from collections.abc import Callable
from typing import Any

from lab.github.state import Job, Runner, Timer, World
from lab.light_runner import act_out


class Puppet:
    """A runner's process. It comes online, and by default takes one job, acts out its script and exits 0.

    With `takes=False` it gets a job only from `take()`; with `finishes=False` it keeps its job until `finish()`.
    """

    def __init__(self, world: World, runner: Runner, on_loop: Callable[..., Any], takes: bool, finishes: bool) -> None:
        self.runner = runner
        self.exit_code: int | None = None
        self._on_loop, self._finishes = on_loop, finishes
        self._timer, self._exited = Timer(), asyncio.Event()
        if not world.connect(runner):
            self.exit_code = 1
            self._exited.set()
        elif world.switches.runners_too_old:
            self._exit(7)
        else:
            runner.notify = self._react
            runner.scale_set.set_online(runner, True, listening=takes)

    @property
    def job(self) -> Job | None:
        return self.runner.job

    def take(self) -> Job | None:
        """Start the job that has waited longest, if there is one and this runner is free."""
        scale_set = self.runner.scale_set

        def take() -> Job | None:
            free = self.exit_code is None and not self.job
            return scale_set.start(self.runner) if free and scale_set.assigned else None

        job: Job | None = self._on_loop(take)
        return job

    def finish(self, result: str = "succeeded") -> None:
        if self.job and self.exit_code is None:
            self._on_loop(self.runner.scale_set.scope.complete, self.job, result)

    def die(self, code: int = 137) -> None:
        """Vanish without a word. GitHub shows the runner online, and busy if it was, for a while longer."""
        self._on_loop(self._exit, code, silently=True)

    def quit(self, code: int = 0) -> None:
        """Sign off and exit, as on SIGINT. A running job fails."""
        job = self.job if self.exit_code is None else None
        self._on_loop(self._exit, code)
        if job:
            self._on_loop(self.runner.scale_set.scope.complete, job, "failed")

    async def wait(self) -> int:
        """The exit code. Await it on the simulator's loop."""
        await self._exited.wait()
        assert self.exit_code is not None
        return self.exit_code

    def _react(self) -> None:
        if self.runner.unaware:
            return
        if self.runner.removed:
            self._exit(0)
        elif self.job and self.job.canceling:
            self.finish("canceled")
        elif self.job and self._finishes:
            seconds, succeeds = act_out(self.job.script)
            self._timer.start(seconds, lambda: self.finish("succeeded" if succeeds else "failed"))

    def _exit(self, code: int, *, silently: bool = False) -> None:
        if self.exit_code is not None:
            return
        runner, scale_set = self.runner, self.runner.scale_set
        self.exit_code, runner.disconnected, runner.notify = code, True, lambda: None
        self._exited.set()
        self._timer.cancel()
        scale_set.set_online(runner, silently)
        if silently:
            self._timer.start(scale_set.switches.offline_after, lambda: scale_set.set_online(runner, False))
        if runner.job and runner.busy:
            scale_set.expect_renewal(runner.job)
