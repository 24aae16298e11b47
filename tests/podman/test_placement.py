"""Where runners land on three Nomad clients."""

from collections import Counter
from urllib.parse import quote

import pytest

from lab import gitea as lab_gitea
from lab import podman as lab_podman
from lab import service
from lab.process import wait_for
from narc.shipped import shipped

pytestmark = pytest.mark.root

CUDA, FEDORA = "cuda-13.0", "fedora-43"
NODES = {"any": "*", "gpu": CUDA, "both": f"{CUDA}, {FEDORA}"}
TINY = {"cpus": 1, "mhz_per_cpu": 200, "memory": 200}  # one node has room for 40
JOBS = {"podman": {}, "qemu": {"image_sha256": "0" * 64, "memory": 1024}}


@pytest.fixture(scope="module", autouse=True)
def nodes(nomad):
    with lab_podman.service() as podman:
        for name, labels in NODES.items():
            podman.add_node(nomad, name, labels=labels, cpu=8000, memory=8000)
        yield


def stop(nomad, job):
    for child in nomad.call("GET", "/jobs", prefix=f"{job}/"):
        nomad.call("DELETE", f"/job/{child['ID']}")
    wait_for(lambda: not service.leftovers(nomad, job), "the runners to go")


def hold(nomad, job):
    """Place a runner and name its node. It gets no credential, and so holds its place without starting."""
    meta = {"runner_name": "waiting", "narc_target": "-", "narc_scaleset": "-"}
    child = nomad.call("POST", f"/job/{job}/dispatch", {"Meta": meta})["DispatchedJobID"]
    return wait_for(lambda: nomad.allocations(child), "a placement")[0]["NodeName"]


def place(nomad, job, count):
    placed = Counter(hold(nomad, job) for _ in range(count))
    stop(nomad, job)
    return placed


@pytest.fixture
def algorithm(nomad):
    def choose(name):
        nomad.call("POST", "/operator/scheduler/configuration", {"SchedulerAlgorithm": name})

    yield choose
    choose("binpack")


@pytest.mark.parametrize("driver", JOBS)
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([], {"any"}),
        (["rust"], {"any"}),
        (["cuda"], {"any"}),
        ([CUDA], {"any", "gpu", "both"}),
        ([FEDORA], {"any", "both"}),
        ([FEDORA, CUDA], {"any", "both"}),
        ([CUDA, "rust"], {"any"}),
    ],
)
def test_a_restricted_node_takes_only_runners_whose_labels_are_all_on_its_list(nomad, driver, labels, expected):
    hcl = shipped(f"jobs/narc-runner-{driver}.nomad.hcl").read_text()
    job = nomad.call("GET", f"/job/{nomad.register(hcl, JOBS[driver] | {'labels': labels})}")

    def fits(node):
        pin = {"LTarget": "${node.unique.name}", "Operand": "=", "RTarget": node}
        child = job | {"ID": "child", "ParameterizedJob": None, "Constraints": [*job["Constraints"], pin]}
        return not nomad.call("POST", "/job/child/plan", {"Job": child})["FailedTGAllocs"]

    assert set(filter(fits, NODES)) == expected
    assert job["Priority"] < 50


def test_a_runner_waits_for_a_node_in_its_pool(nomad):
    nomad.call("POST", "/node/pools", {"Name": "gpu"})
    child = nomad.dispatch(lab_podman.register(nomad, "pooled", node_pool="gpu"), "pooled", "unused")
    evaluations = f"/job/{quote(child, safe='')}/evaluations"
    wait_for(lambda: any(each["Status"] == "blocked" for each in nomad.call("GET", evaluations)), "a blocked runner")
    assert nomad.allocations(child) == []


def test_the_spread_algorithm_spreads_runners_over_the_nodes_that_allow_them(nomad, algorithm):
    algorithm("spread")
    # For a batch job Nomad compares only two nodes, drawn at random. So among three the shares need not be equal.
    assert set(place(nomad, lab_podman.register(nomad, "all", labels=[CUDA], **TINY), 14)) == set(NODES)
    assert place(nomad, lab_podman.register(nomad, "two", labels=[FEDORA], **TINY), 4) == {"any": 2, "both": 2}


def test_by_default_nomad_fills_one_node_first(nomad):
    assert list(place(nomad, lab_podman.register(nomad, "packed", labels=[FEDORA], **TINY), 4).values()) == [4]


def test_a_small_runner_passes_a_large_one_which_starts_once_it_fits(nomad):
    # Production has taken most of the only node that allows these runners.
    production = lab_podman.register(nomad, "production", memory=6000)
    assert hold(nomad, production) == "any"
    sizes = {"large": 4000, "small": 1000}
    sets = [service.scale_set(name, lab_podman.register(nomad, name, memory=size)) for name, size in sizes.items()]
    with lab_gitea.served() as gitea:
        repo = gitea.add_repo("acme/app")
        with service.running(nomad, service.target(gitea, "acme", *sets)) as narc:
            (large,) = gitea.queue(repo, "large")
            wait_for(lambda: "memory" in (narc.scale_set("large")["why"] or ""), "narc to say why the large job waits")
            (small,) = gitea.queue(repo, "small")
            wait_for(lambda: gitea.job(small)["status"] == "completed", "the small job", timeout=120, every=0.3)
            assert gitea.job(large)["status"] == "queued"
            stop(nomad, production)
            wait_for(lambda: gitea.job(large)["status"] == "completed", "the large job", timeout=120, every=0.3)
            assert [gitea.job(job)["conclusion"] for job in (small, large)] == ["success", "success"]
