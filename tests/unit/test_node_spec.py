import json
import re

import pytest

from narc.errors import NarcError
from narc.node import spec
from narc.shipped import shipped

LEAST = {"image_url": "https://images.example/a.img", "image_sha256": "ab" * 32}
PEM = "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"


def parse(recipe=None, **given):
    return spec.parse(LEAST | given | {"recipe": recipe})


def test_values_as_people_save_them_equal_clean_ones():
    clean = {"scripts": ["#!/bin/sh\nid\n"], "ca_certificates": PEM, "packages": ["a", "b"], "no_proxy": "x,y"}
    messy = {
        "scripts": ["\ufeff#!/bin/sh\r\nid\r\n\r\n"],
        "ca_certificates": "\ufeff" + PEM.replace("\n", "\r\n"),
        "packages": ["b a\n", "a"],
        "no_proxy": "x, y\n",
    }
    assert parse(clean | {"runner_version": "2.330.0", "runner_mirror": "http://m"}) == parse(
        messy | {"runner_version": "v2.330.0", "runner_mirror": "http://m/"},
        image_sha256="AB" * 32 + "\n",
        accelerator="KVM",
    )


def test_a_script_without_an_interpreter_stops_at_its_first_error():
    assert parse({"scripts": ["false\ntrue"]}).recipe.scripts == ["#!/bin/bash -e\nfalse\ntrue\n"]


@pytest.mark.parametrize(
    ("change", "rebakes"),
    [
        ({"packages": ["hello"]}, True),
        ({"scripts": ["id"]}, True),
        ({"runner_version": "2.330.0"}, True),
        ({"gitea_runner_version": "none"}, True),
        ({"proxy": "http://proxy:3128"}, False),
        ({"ca_certificates": PEM}, False),
        ({"env": {"A": "b"}}, False),
        ({"max_age_days": 2}, False),
    ],
)
def test_only_what_goes_into_the_image_changes_its_key(change, rebakes):
    assert (parse(change).recipe.key() != parse().recipe.key()) == rebakes


def test_shapes_share_an_image():
    assert parse(cpus=8, memory=16384, disk=99999).recipe.key() == parse().recipe.key()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"image_sha256": "abc"}, "image_sha256 must be 64 hexadecimal digits"),
        ({"image_url": "ftp://x/y"}, "image_url must be an http"),
        ({"image_url": "https://me:secret@x/y"}, "with no user name"),
        ({"memory": 4}, "memory must be a whole number, at least 512; it is 4"),
        ({"cpus": 1.5}, "cpus must be a whole number"),
        ({"accelerator": "xen"}, "accelerator must be kvm or tcg"),
        ({"dns": "${meta.narc_dns}"}, "narc_dns"),
        ({"recipe": {"package": []}}, "no setting 'package'"),
        ({"recipe": {"packages": "hello"}}, "packages must be a list"),
        ({"recipe": {"scripts": [1]}}, "each of scripts must be a string"),
        ({"recipe": {"image_disk": 99999}}, "must not be larger than disk"),
        ({"recipe": {"runner_version": "newest"}}, "runner_version must be latest"),
        ({"recipe": {"ca_certificates": "/etc/ca.pem"}}, "not the name of a file"),
        ({"recipe": {"ca_certificates": PEM + "-----BEGIN PRIVATE KEY-----"}}, "private key"),
        ({"recipe": {"env": {"A=B": "c"}}}, "not the name of an environment variable"),
        ({"recipe": {"proxy": "me:secret@proxy"}}, "proxy must be an http"),
    ],
)
def test_a_mistake_is_named(given, message):
    with pytest.raises(NarcError, match=re.escape(message)) as error:
        spec.parse(LEAST | given)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("text", ["{", json.dumps([1])])
def test_settings_that_are_no_json_object_are_refused(text):
    with pytest.raises(NarcError, match="NARC_VM"):
        spec.loads(text, "")


def test_the_runner_job_and_the_upkeep_job_take_the_same_variables():
    runner, upkeep = (
        re.search(r'(?sm)^variable .*^job "', shipped(f"jobs/narc-{name}.nomad.hcl").read_text())[0]
        for name in ("runner-qemu", "upkeep")
    )
    assert runner == upkeep
    assert all(f'variable "{key}"' in runner and f"= var.{key}\n" in runner for key in spec.RECIPE_KEYS)
