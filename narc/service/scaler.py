"""One scale set's loop: observe, plan, apply."""

import asyncio
import contextlib
import random
import time
from collections.abc import Coroutine
from dataclasses import replace

from narc.config import ScaleSet
from narc.core import planner
from narc.core.model import ForgeView, Policy, Reason, Snapshot, State
from narc.core.planner import Action, Launch, Reap, Retire, Stop
from narc.core.runners import Runner, track
from narc.core.trend import Trend
from narc.errors import NarcError
from narc.forges import Forge
from narc.http import ApiError
from narc.nomad.cluster import Cluster
from narc.nomad.state import Record
from narc.service.hands import Hands, Identity
from narc.service.journal import Journal
from narc.service.turns import Turns

_RETRY_AFTER, _RETRY_SWEEP_AFTER, _ASK_AGAIN_AFTER = 2, 15, 5
_REST_PER_RUNNER = 50e-6  # lets events gather, so that a burst costs few passes


class Scaler:
    def __init__(
        self,
        identity: Identity,
        settings: ScaleSet,
        forge: Forge,
        record: Record,
        cluster: Cluster,
        turns: Turns,
        journal: Journal,
    ) -> None:
        self._woken = asyncio.Event()
        self.identity, self.settings, self.forge, self.journal = identity, settings, forge, journal
        self.queue = forge.queue(settings, record, self.wake)
        self.leaving = False  # it has left the configuration
        self.paused = False
        self.runners: dict[str, Runner] = {}
        self.trend = Trend()
        self.unplaced = ""  # Nomad's reason
        self.launching: set[str] = set()
        self._record, self._cluster, self._mirror, self._turns = record, cluster, cluster.mirror, turns
        self._hands = Hands(identity, self.queue, cluster, journal)
        self._tasks = asyncio.TaskGroup()
        self._in_hand: set[str] = set()  # names that an action is under way for: each has one at a time
        self._retiring: set[str] = set()
        self._condemned: dict[str, Reason] = {}

    def wake(self) -> None:
        self._woken.set()

    def policy(self, now: float) -> Policy:
        job = self._mirror.runner_jobs[self.settings.job]
        policy = self.settings.policy(now, None if job.problem else job.changed)
        return replace(policy, max=0) if self.leaving else policy

    async def run(self) -> None:
        """Returns once the scale set has left the configuration and nothing of it remains."""
        async with self._tasks:
            self.queue.configure(self.settings, self.policy(time.time()).max, leaving=self.leaving)
            watching = self._tasks.create_task(self.queue.watch())
            while not await self._turn():
                await asyncio.sleep(len(self.runners) * _REST_PER_RUNNER)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(1 if self.runners or self.trend.is_eventful else 4):
                        await self._woken.wait()
            watching.cancel()

    async def _turn(self) -> bool:
        self._woken.clear()
        try:
            if not self._mirror.link.trouble and not self.paused:
                self._pass(time.time())
                unsure = self._record.stored and self.queue.trouble  # of what is left at the forge
                if self.leaving and not self.runners and not self._in_hand and not unsure:
                    await self.queue.dissolve()
                    return True
        except Exception as error:  # one scale set's trouble must not end the others
            self.journal.log.error("pass failed", error=str(error), exc_info=not isinstance(error, NarcError))
            await asyncio.sleep(_RETRY_SWEEP_AFTER if self.leaving else _RETRY_AFTER)
        return False

    def _pass(self, now: float) -> None:
        policy = self.policy(now)
        stuck = planner.is_stuck(policy, list(self.runners.values()), self.trend, now)
        self.queue.configure(self.settings, policy.max, leaving=self.leaving, stuck=stuck)
        forge = self.queue.view()
        runners = self._observe(policy, forge, now)
        for action in planner.plan(policy, runners, forge, self.trend, now):
            self._apply(action, policy, forge, now)

        for name in self._hands.belongings(forge):
            if name not in self.runners and name not in self._in_hand:
                self._start(name, self._sweep(name))
        if planner.is_booting(runners):
            self.queue.hurry()
        if not (unplaced := planner.longest_unplaced(runners, now)):
            self.unplaced = ""
        elif "" not in self._in_hand:
            self._start("", self._ask_why_unplaced(unplaced))

    def _observe(self, policy: Policy, forge: ForgeView, now: float) -> list[Runner]:
        seen = Snapshot(
            forge=forge,
            children=self._mirror.children(self.identity.key),
            launching=frozenset(self.launching),
            verdicts=self._condemned,
            retiring=frozenset(self._retiring),
        )
        before, self.runners = self.runners, track(self.runners, seen, now)
        for runner in self.runners.values():
            self.journal.moved(before.get(runner.name), runner, now)
        runners = list(self.runners.values())
        self.trend = planner.follow(self.trend, policy, runners, forge, now)
        return runners

    def _apply(self, action: Action, policy: Policy, forge: ForgeView, now: float) -> None:
        self.journal.log.debug("planned", action=repr(action), waiting=forge.waiting, max=policy.max, warm=policy.warm)
        if isinstance(action, Launch):
            name = f"{self.identity.prefix}{random.getrandbits(40):010x}"
            self.launching.add(name)
            self.runners[name] = Runner(name=name, state=State.PENDING, since=now)
            self._start(name, self._launch(name, policy.job, forge.seniority, now))
        elif action.runner not in self._in_hand:
            runner = self.runners[action.runner]
            match action:
                case Retire(reason=reason):
                    self._retiring.add(runner.name)
                    self.trend = self.trend.after_stall(now) if reason is Reason.STALLED else self.trend
                    self._start(runner.name, self._retire(runner, reason))
                case Stop(reason=reason):
                    self._condemned[runner.name] = reason
                    self._start(runner.name, self._hands.stop(runner, reason))
                case Reap():
                    self._start(runner.name, self._reap(runner))
            self.wake()

    def _start(self, name: str, work: Coroutine[None, None, None]) -> None:
        async def attend() -> None:
            try:
                await work
            except Exception as error:  # the next pass plans it again
                expected = isinstance(error, NarcError)
                self.journal.log.warning("action failed", runner=name, error=str(error), exc_info=not expected)
                await asyncio.sleep(max(_RETRY_AFTER, error.retry_after if isinstance(error, ApiError) else 0))
            self._in_hand.remove(name)
            self.wake()

        self._in_hand.add(name)
        # A task that is cancelled before it starts never awaits its work.
        self._tasks.create_task(attend(), name=name).add_done_callback(lambda _: work.close())

    async def _launch(self, name: str, job: str, seniority: int | None, began: float) -> None:
        try:
            async with self._turns.take(seniority):
                await self._hands.launch(name, job)
            calls = self.trend.calls.after_success()
        except Exception as error:  # whatever it was, the next launch must not follow at once
            self.journal.launch_failed(name, error)
            pause = error.retry_after if isinstance(error, ApiError) else 0
            calls = self.trend.calls.after_failure(str(error), launched=began, now=time.time(), at_least=pause)
        self.trend = replace(self.trend, calls=calls)
        self.launching.remove(name)

    async def _retire(self, runner: Runner, reason: Reason) -> None:
        try:
            retired = await self._hands.retire(runner, reason)
        finally:
            self._retiring.remove(runner.name)
            self.wake()
        if retired:
            self._condemned[runner.name] = reason
        else:
            await asyncio.sleep(_RETRY_AFTER)

    async def _reap(self, runner: Runner) -> None:
        reason = await self._hands.reap(runner)
        self._condemned.pop(runner.name, None)
        self.trend = planner.after_ending(self.trend, runner, reason, time.time())

    async def _sweep(self, name: str) -> None:
        if not await self._hands.sweep(name):
            await asyncio.sleep(_RETRY_SWEEP_AFTER)

    async def _ask_why_unplaced(self, runner: Runner) -> None:
        assert runner.child
        self.unplaced = await self._cluster.why_unplaced(runner.child)
        await asyncio.sleep(_ASK_AGAIN_AFTER if self.unplaced else 1)
