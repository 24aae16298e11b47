"""Every setting, with its default."""

import os
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from narc.config import values as v
from narc.core.model import Policy
from narc.core.schedule import covers

MOST_SCALE_SETS = 500


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class Schedule(Table):
    cron: v.Cron
    timezone: v.Timezone = "UTC"
    warm: v.Count | None = None
    max: v.Count | None = None

    @model_validator(mode="after")
    def _changes_something(self) -> Self:
        if self.warm is None and self.max is None:
            raise ValueError("a schedule needs warm, max or both")
        return self


class ScaleSet(Table):
    name: v.Label
    job: v.JobName
    max: v.Count
    warm: v.Count = 0
    labels: tuple[v.Label, ...] = Field((), max_length=100)
    runner_group: v.Label = "default"
    max_duration: v.Timeout = 6.25 * 3600
    idle_timeout: v.Duration = 300
    prepare_timeout: v.Timeout = 2 * 3600
    start_timeout: v.Timeout = 240
    stall_timeout: v.Timeout = 60
    end_timeout: v.Timeout = 30
    scale_up_delay: v.Duration = 0
    schedule: tuple[Schedule, ...] = Field((), max_length=100)

    @model_validator(mode="before")
    @classmethod
    def _labelled_by_name(cls, table: Any) -> Any:
        unlabelled = isinstance(table, dict) and isinstance(table.get("name"), str) and not table.get("labels")
        return table | {"labels": [table["name"]]} if unlabelled else table

    def policy(self, now: float, job_changed: float | None) -> Policy:
        """The settings in force at `now`. Where schedules overlap, the later one wins."""
        sizes = {"max": self.max, "warm": self.warm}
        for schedule in self.schedule:
            if covers(schedule.cron, schedule.timezone, now):
                sizes |= schedule.model_dump(include={"max", "warm"}, exclude_none=True)
        return Policy(
            job=self.job,
            labels=frozenset(self.labels),
            max=sizes["max"],
            warm=sizes["warm"],
            max_duration=self.max_duration,
            idle_timeout=self.idle_timeout,
            prepare_timeout=self.prepare_timeout,
            start_timeout=self.start_timeout,
            stall_timeout=self.stall_timeout,
            end_timeout=self.end_timeout,
            scale_up_delay=self.scale_up_delay,
            job_changed=job_changed,
        )


class Auth(Table):
    token_file: v.File | None = None
    app_client_id: v.Label | None = None
    private_key_file: v.File | None = None
    installation_id: int | None = Field(None, ge=0)

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.token_file and (self.app_client_id or self.private_key_file or self.installation_id):
            raise ValueError("give either token_file or the App's settings, not both")
        if not self.token_file and not (self.app_client_id and self.private_key_file):
            raise ValueError("give token_file, or app_client_id with private_key_file")
        return self


class Target(Table):
    url: v.Url
    forge: Annotated[Literal["github", "gitea"], v.Lower] = "github"
    ca_file: v.File | None = None
    auth: Auth
    scaleset: tuple[ScaleSet, ...] = Field(min_length=1, max_length=MOST_SCALE_SETS)

    @property
    def path(self) -> list[str]:
        return urlsplit(self.url).path.split("/")[1:]

    @property
    def is_enterprise(self) -> bool:
        return len(self.path) == 2 and self.path[0].lower() == "enterprises"

    @model_validator(mode="after")
    def _suits_the_forge(self) -> Self:
        _refuse_repeats("scale set name", (scale_set.name for scale_set in self.scaleset))
        if self.forge == "github":
            if len(self.path) not in (1, 2):
                raise ValueError('url must end in ORG, ORG/REPO or enterprises/NAME; for Gitea, set forge = "gitea"')
            if self.is_enterprise and not self.auth.token_file:
                raise ValueError("a GitHub App cannot manage an enterprise's runners; give token_file")
        elif not self.auth.token_file:
            raise ValueError("Gitea has no Apps; give token_file")
        elif any(scale_set.runner_group.lower() != "default" for scale_set in self.scaleset):
            raise ValueError("Gitea has no runner groups; remove runner_group")
        elif label := next((label for each in self.scaleset for label in each.labels if ":" in label), None):
            raise ValueError(f"Gitea's runner would read the colon in {label!r} as a schema; give the bare label")
        return self


class Nomad(Table):
    namespace: v.Namespace = Field(
        default_factory=lambda: os.environ.get("NOMAD_NAMESPACE") or "narc", validate_default=True
    )
    state_variable: v.VariablePath = "narc/state"


class Basics(BaseSettings):
    """The settings that the environment alone can give."""

    model_config = SettingsConfigDict(
        extra="forbid",
        frozen=True,
        env_prefix="NARC_",
        env_ignore_empty=True,
        env_nested_delimiter="_",
        env_nested_max_split=1,
    )

    listen: v.Listen = ":9090"
    log_level: Annotated[Literal["debug", "info", "warning", "error"], v.Lower] = "info"
    log_format: Annotated[Literal["auto", "json", "text"], v.Lower] = "auto"
    nomad: Nomad = Field(default_factory=Nomad)

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: Any, init_settings: Any, env_settings: Any, *_: Any, **__: Any
    ) -> tuple[Any, ...]:
        return env_settings, init_settings

    @property
    def address(self) -> tuple[str, int]:
        """The host and port of `listen`. An empty host means every interface."""
        host, _, port = self.listen.rpartition(":")
        return host.strip("[]"), int(port)


class Config(Basics):
    target: tuple[Target, ...] = Field(min_length=1, max_length=MOST_SCALE_SETS)

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        _refuse_repeats("target", (target.url for target in self.target))
        if sum(len(target.scaleset) for target in self.target) > MOST_SCALE_SETS:
            raise ValueError(f"one service takes at most {MOST_SCALE_SETS} scale sets; split them over several")
        return self


def _refuse_repeats(what: str, names: Iterable[str]) -> None:
    for name, times in Counter(name.lower() for name in names).items():
        if times > 1:
            raise ValueError(f"the {what} {name!r} appears {times} times, ignoring case; keep one")
