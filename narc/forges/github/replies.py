"""What the Actions service sends. Keys come in any case, and any field may be absent or null."""

import json
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator, model_validator

from narc.core.model import Registration


def _or_none(value: object, parse: Any) -> Any:
    try:
        return parse(value)
    except ValidationError:
        return None


Lenient = WrapValidator(_or_none)


class Shape(BaseModel):
    model_config = ConfigDict(
        alias_generator=lambda name: name.replace("_", ""), coerce_numbers_to_str=True, hide_input_in_errors=True
    )

    @model_validator(mode="before")
    @classmethod
    def _fold_keys(cls, raw: Any) -> Any:
        return {k.lower(): v for k, v in raw.items() if v is not None} if isinstance(raw, dict) else raw


class Listing(Shape):
    value: list[Any] = []


class Statistics(Shape):
    total_available_jobs: int = 0
    total_assigned_jobs: int = 0
    total_running_jobs: int = 0
    total_registered_runners: int = 0
    total_idle_runners: int = 0


class Named(Shape):
    id: int = 0
    name: str = ""


class Set(Named):
    runner_group_id: int = 0
    labels: list[Named] = []
    statistics: Statistics | None = None


class Session(Shape):
    session_id: str
    message_queue_url: str = Field("", repr=False)
    message_queue_access_token: str = Field("", repr=False)
    statistics: Statistics | None = None


class Agent(Named):
    runner_scale_set_id: int = 0
    status: Any = ""
    busy: Any = False

    @property
    def registration(self) -> Registration:
        # The status is sometimes the number of its enum member.
        online = str(self.status).lower() in ("online", "2")
        return Registration(id=self.id, online=online, busy=self.busy is True, scale_set=self.runner_scale_set_id)


class Minted(Shape):
    runner: Agent
    encoded_jit_config: str = Field(repr=False)


class Event(Shape):
    message_type: str = ""
    job_id: str = ""
    runner_request_id: int = 0
    runner_name: str = ""
    owner_name: str = ""
    repository_name: str = ""
    job_display_name: str = ""
    queue_time: Annotated[datetime | None, Lenient] = None
    scale_set_assign_time: Annotated[datetime | None, Lenient] = None

    @property
    def key(self) -> str:
        """github.com gives every job request id 0, and old servers give no job id."""
        return self.job_id or str(self.runner_request_id)


class Message(Shape):
    message_id: int
    message_type: Any = ""
    body: Any = ""
    statistics: Annotated[Statistics | None, Lenient] = None

    @property
    def events(self) -> list[Event]:
        """Those that can be read. A message that cannot must still be acknowledged, or it blocks the queue."""
        try:
            items = list(json.loads(self.body)) if self.message_type == "RunnerScaleSetJobMessages" else []
        except (ValueError, TypeError):
            return []
        return [event for item in items if (event := _or_none(item, Event.model_validate))]


def seconds(moment: datetime | None) -> float | None:
    """Year 1 means unset, and a time with no zone is UTC."""
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() if moment and moment.year > 2000 else None
