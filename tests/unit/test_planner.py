"""The invariants, over generated scale sets."""

from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from narc.core import planner
from narc.core.model import Child, ForgeView, Job, Phase, Policy, Reason, Registration, Snapshot, State
from narc.core.planner import Launch, Reap, Retire, Stop, plan
from narc.core.runners import track
from narc.core.trend import Trend

NOON = 1_800_000_000
spans = st.sampled_from([0, 2, 30, 1000])
policies = st.builds(
    Policy,
    job=st.just("runner"),
    labels=st.just(frozenset({"linux"})),
    max=st.integers(0, 8),
    warm=st.integers(0, 4),
    **dict.fromkeys(
        ["max_duration", "idle_timeout", "prepare_timeout", "start_timeout", "stall_timeout", "end_timeout"],
        spans.map(lambda s: s + 1),
    ),
    scale_up_delay=spans,
    job_changed=st.sampled_from([None, 0, 0, NOON]),
)
facts = st.tuples(
    st.sampled_from([None, Phase.RUNNING, Phase.RUNNING, *Phase]),
    st.sampled_from([None, Registration(id=1), Registration(id=1, online=True), Registration(id=1, online=True)]),
    st.sampled_from([None, None, None, Job(id="1"), Job(id="1", over=True)]),
)


def snapshot(rows, **forge):
    named = {f"r{number}": row for number, row in enumerate(rows)}
    return Snapshot(
        children={n: Child(id=n, job="runner", runner=n, dispatched=1, phase=p) for n, (p, _, _) in named.items() if p},
        launching=frozenset(name for name, (phase, _, _) in named.items() if not phase),
        forge=ForgeView(
            registrations={name: row[1] for name, row in named.items() if row[1]},
            jobs={name: row[2] for name, row in named.items() if row[2]},
            **forge,
        ),
    )


snapshots = st.builds(
    snapshot, st.lists(facts, max_size=8), waiting=st.none() | st.integers(0, 12), complete=st.booleans()
)


def decide(policy, seen, lasted):
    """The runners and the plan, after `seen` has stood unchanged for a while."""
    runners, trend = {}, Trend()
    for now in NOON - lasted, NOON:
        runners = track(runners, seen, now)
        trend = planner.follow(trend, policy, list(runners.values()), seen.forge, now)
    return runners, plan(policy, list(runners.values()), seen.forge, trend, NOON)


def invariant(test):
    return settings(max_examples=400)(given(policies, snapshots, spans)(test))


@invariant
def test_a_runner_with_a_job_is_stopped_only_by_max_duration(policy, seen, lasted):
    for action in decide(policy, seen, lasted)[1]:
        job = seen.forge.jobs.get(getattr(action, "runner", None))
        if job and not job.over and seen.children[action.runner].phase not in (Phase.OVER, Phase.EVICTED):
            assert action == Stop(action.runner, Reason.MAX_DURATION)
            assert lasted >= policy.max_duration


@invariant
def test_no_other_runner_is_stopped_before_the_forge_has_let_go_of_it(policy, seen, lasted):
    stops = [action for action in decide(policy, seen, lasted)[1] if isinstance(action, Stop)]
    assert {stop.reason for stop in stops} <= {Reason.MAX_DURATION, Reason.EVICTED}


@invariant
def test_launches_never_pass_max(policy, seen, lasted):
    runners, actions = decide(policy, seen, lasted)
    live = sum(runner.phase is not Phase.OVER for runner in runners.values())
    assert Launch() not in actions or live + actions.count(Launch()) <= policy.max


@invariant
def test_launches_reach_the_target_or_max(policy, seen, lasted):
    runners, actions = decide(policy, seen, lasted)
    if seen.forge.waiting is None or policy.job_changed is None:
        assert Launch() not in actions
    elif lasted >= policy.scale_up_delay:
        supply = sum(runner.state in planner.SUPPLY for runner in runners.values())
        needed = min(
            seen.forge.waiting + policy.warm - supply, policy.max - sum(map(planner.holds_a_slot, runners.values()))
        )
        assert actions.count(Launch()) == max(0, needed)


@invariant
def test_an_incomplete_listing_justifies_no_retirement(policy, seen, lasted):
    seen = replace(seen, forge=replace(seen.forge, complete=False))
    assert not any(isinstance(action, Retire) for action in decide(policy, seen, lasted)[1])


@invariant
def test_exactly_the_ended_are_reaped_and_each_runner_gets_one_action(policy, seen, lasted):
    actions = [action for action in decide(policy, seen, lasted)[1] if action != Launch()]
    over = {name for name, child in seen.children.items() if child.phase is Phase.OVER}
    assert {action.runner for action in actions if isinstance(action, Reap)} == over
    assert len({action.runner for action in actions}) == len(actions)


@invariant
def test_trimming_never_cuts_into_the_target(policy, seen, lasted):
    runners, actions = decide(policy, seen, lasted)
    trimmed = [a for a in actions if isinstance(a, Retire) and a.reason in (Reason.SURPLUS, Reason.IDLE_TIMEOUT)]
    if trimmed:
        assert len(trimmed) <= planner.excess(policy, list(runners.values()), seen.forge.waiting)
        assert Launch() not in actions


def test_a_runner_that_had_a_job_is_never_supply_again():
    online = Registration(id=1, online=True)
    runners = track({}, snapshot([(Phase.RUNNING, online, Job(id="1"))], complete=True), NOON)
    assert track(runners, snapshot([(Phase.RUNNING, online, None)], complete=True), NOON)["r0"].state is State.ENDING
