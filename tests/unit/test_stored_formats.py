"""What format 1 stored. Every later release must open these as they are."""

import json

from lab.memory.world import simulate
from narc.core.names import runner_prefix, scale_set_key

KEY, PREFIX = "93932ea028d75755", "linux-3bb7feaf-"


def test_names_are_stable():
    assert scale_set_key("https://GitHub.com/acme/", "Linux") == KEY
    assert runner_prefix("00112233aabbccdd", "https://github.com/acme", "linux") == PREFIX
    assert runner_prefix("00112233aabbccdd", "https://github.com/acme", "日本.{{x}}").startswith("x-")


def test_a_scale_set_stored_in_format_1_is_wound_down():
    async def scenario(world):
        settings = {
            "url": "https://github.com/acme",
            "forge": "github",
            "auth": {"token_file": str(world.token_file)},
            "scaleset": [
                {
                    "name": "linux",
                    "job": "runner",
                    "max": 2,
                    "labels": ["linux"],
                    "runner_group": "default",
                    "max_duration": "22500s",
                }
            ],
        }
        record = {"format": "1", "settings": json.dumps(settings), "created": '["linux"]', "id": "1", "session": ""}
        credential = {"jitconfig": world.github.mint("acme", "linux", f"{PREFIX}0123456789"), "forge": "github"}
        world.nomad.variables.items |= {
            "narc/state": {"format": "1", "deployment": "00112233aabbccdd"},
            f"narc/state/sets/{KEY}": record,
            f"nomad/jobs/runner/{PREFIX}0123456789": credential,
        }
        await world.start(world.target("gitea"))
        await world.until(lambda: not world.github.scale_sets() and not world.leftovers())

    assert len(simulate(scenario).log("orphan swept")) == 1


def test_a_newer_format_is_refused_and_left_as_it_is():
    async def scenario(world):
        world.nomad.variables.items["narc/state"] = {"format": "2"}
        narc = world.spawn(world.target("github"))
        await world.until(lambda: "from a newer narc" in str(narc.report["troubles"]))

    assert simulate(scenario).nomad.variables.items == {"narc/state": {"format": "2"}}
