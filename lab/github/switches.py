"""What is unknown about GitHub, differs between its editions, or goes wrong there. Any of it may change mid-test.

Faults of the transport are in lab.wire.Faults.
"""

from dataclasses import dataclass, field


@dataclass(kw_only=True, slots=True)
class Switches:
    # Editions
    acquire: bool = False  # GHES: jobs are offered, and wait until acquired
    single_label: bool = False  # older GHES: a set's labels after the first vanish

    # Seconds
    poll_seconds: float = 50
    session_lapse: float = 70  # from the start of the holder's last poll
    token_lifetime: float = 3600
    reassign_after: float = 300  # a job that no runner takes is canceled and assigned again, three times
    offline_after: float = 60  # a silent runner still shows as online
    lost_job_after: float = 600  # a runner that died in its job still shows as busy
    clock_skew: float = 0  # how far GitHub's clock is ahead, for tokens

    # Unknowns
    filter_by_last_message: bool = False  # lastMessageId acknowledges a message
    refuse_repeated_ack: bool = True
    frozen_redelivery: bool = True  # a message that comes again has its old statistics
    frozen_set_statistics: bool = False  # reading a set gives the statistics of its last message
    session_takeover: bool = False  # a new session ends the old one instead of getting 409
    serve_lapsed: bool = False  # a lapsed holder is still served beside its successor
    delete_missing_runner: int = 404  # or 204
    patch_labels: bool = False
    rematch_on_raise: bool = True  # if not, jobs held back by the capacity wait until another is queued
    moving_service: bool = False  # each admin token is good for a service URL of its own
    registration_cap: int | None = None  # for each scope in 5 minutes; 1,500 at GitHub

    # Access
    revoked: bool = False  # the PAT and the App's key
    forbidden: bool = False  # they lack the permission to manage runners
    app_installed: bool = True
    missing_scopes: list[str] = field(default_factory=list)  # every other scope exists
    runners_too_old: bool = False

    # Shapes of the scale set service's replies
    bom: bool = False
    flip_key_case: bool = False  # of each key's first letter
    nulls: bool = False  # in place of empty and unset values
    no_time_zone: bool = False
    empty_queue_url: bool = False
    empty_runner_list: bool = False
    numeric_status: bool = False
    never_busy: bool = False

    # Statistics and events
    statistics: dict[str, int] = field(default_factory=dict)  # stuck values, such as {"totalAssignedJobs": 0}
    phantom_jobs: int = 0  # added to totalAssignedJobs
    lose_events: float = 0  # the chance for each
    repeat_events: float = 0  # the chance for each
    delay_events: float = 0  # each by up to this many seconds, so they also change order
    lose_acquires: float = 0  # the chance for each job, which is offered again a second later
    backlog: int = 500  # older events are cut
