"""The image and the Compose files, on a real engine."""

import json
import re
import shutil
import sys

import pytest
from buckets import WEED
from engine import BUILD_DEADLINE, Compose
from example import ENDLESS, accuracy, resumed_step, saved_step
from harness import wait_for
from safetensors.numpy import load_file

IMAGE = "paceline-node"
PARTS = ["model", "optimizer"]


@pytest.fixture
def compose(engine):
    made = Compose(engine)
    yield made
    print(made.log())
    made.do("down", "--volumes", "--timeout", 0)


def crash(engine, container):
    """`docker kill` would count as a wish that it stay down."""
    before = engine.inspect(container)
    engine.do("sh", "-c", f"kill -KILL {before['State']['Pid']}")

    def is_back():
        now = engine.inspect(container)
        return now["RestartCount"] == before["RestartCount"] + 1 and now["State"]["Pid"] != 0

    wait_for(is_back, "the engine restart it")


def wait_event(compose, kind):
    def seen():
        return compose.status() and [event for event in compose.events() if event["kind"] == kind]

    return wait_for(seen, f"the event {kind}")[0]


def exit_codes(compose):
    containers = compose.containers("coord") + compose.containers("node")
    return [int(code) for code in compose.engine.do("docker", "wait", *containers).split()]


def exported(compose, step, folder):
    """Each tensor's bytes."""
    tensors = {}
    for part in PARTS:
        file = f"/checkpoints/{part}.safetensors"
        words = ["checkpoint", "export", "--dir", "/checkpoints", "--step", step, "--state", part]
        compose.do("run", "--rm", "coord", "paceline", *words, file)
        compose.do("cp", f"coord:{file}", folder)
        for name, values in load_file(folder / f"{part}.safetensors").items():
            tensors[part, name] = values.tobytes()
    return tensors


def test_up_trains_the_example_to_its_end(compose):
    assert accuracy(compose.do("up", deadline=BUILD_DEADLINE)) > 0.85
    assert exit_codes(compose) == [0, 0, 0]
    assert "finished all 4690 steps" in compose.log("coord")
    assert "finished" in compose.do("run", "--rm", "coord", "paceline", "status")


def test_the_dashboard_answers_only_to_its_own_names(engine, compose):
    compose.variables |= {"TRAINER": " ".join(ENDLESS), "DASHBOARD_NAMES": "proxy.example"}
    compose.do("up", "--wait")
    ask = """if True:
        import http.client, sys
        for name in sys.argv[2:]:
            connection = http.client.HTTPConnection(sys.argv[1])
            connection.request("GET", "/metrics", headers={"Host": f"{name}:7480"})
            print(connection.getresponse().status)
    """
    names = ["localhost", "proxy.example", "elsewhere.example", "elsewhere"]
    published = engine.do(sys.executable, "-c", ask, "127.0.0.1:7480", *names)
    assert published.split() == ["200", "200", "403", "403"]
    names = ["coord", "paceline-coord-1"]
    assert (
        compose.do("exec", "node", "python", "-c", ask, "coord:7480", *names).split() == ["200"] * 2
    )


def test_no_disturbance_changes_a_bit(engine, compose, tmp_path):
    compose.variables |= {"TRAINER": " ".join(ENDLESS), "PACELINE_EXACT": 1}
    compose.do("up", "--wait")
    compose.wait_training(2)
    assert "n1.0" in compose.paceline("status")
    fetch = "import sys, urllib.request as r; print(r.urlopen(sys.argv[1]).read().decode())"
    metrics = engine.do(sys.executable, "-c", fetch, "http://127.0.0.1:7480/metrics", no_proxy="*")
    assert "paceline_step " in metrics

    crash(engine, compose.containers("node")[0])
    assert wait_event(compose, "node_lost")["step"] > 0
    compose.wait_training(2)

    crash(engine, *compose.containers("coord"))
    wait_event(compose, "coordinator_restarted")
    compose.wait_training(2)

    compose.do("up", "--detach", "--scale", "node=3")
    compose.wait_training(3)
    compose.do("up", "--detach", "--scale", "node=2")
    wait_event(compose, "node_left")
    step = compose.wait_training(2)["step"]
    kinds = [event["kind"] for event in compose.events()]
    assert not {"state_lost", "job_resumed"} & set(kinds)

    compose.do("down")
    compose.do("up", "--detach", "--scale", "node=1")
    compose.wait_training(1)
    assert resumed_step(compose.log("coord")) >= step
    compose.paceline("ping")
    compose.do("stop")
    assert exit_codes(compose) == [0, 0]
    step = saved_step(compose.log("coord"))
    disturbed = exported(compose, step, tmp_path)

    # The learning rate depends on the job's length, so this is as long, and saves on its way.
    compose.do("down", "--volumes")
    compose.variables["PACELINE_CHECKPOINT_EVERY"] = step
    compose.do("up", "--detach", "--scale", "node=1")
    wait_for(lambda: "saved a checkpoint" in compose.log("coord"), "the same step")
    compose.do("stop")
    assert len(disturbed) == 18
    assert exported(compose, step, tmp_path) == disturbed


@pytest.mark.parametrize("service", ["coord", "node"])
def test_it_is_process_1_and_reaps_orphans(compose, service):
    compose.variables["TRAINER"] = "sleep infinity"
    compose.do("up", "--detach", service, "--scale", f"{service}=1")
    wait_for(lambda: compose.ask("exec", service, "paceline", "ping").returncode == 0, "an answer")
    inside = ["exec", service, "sh", "-ec"]
    assert compose.do(*inside, "cat /proc/1/comm; id -u").split() == ["paceline", "10001"]

    orphan = int(compose.do(*inside, "sleep infinity >/dev/null 2>&1 & echo $!"))
    assert "PPid:\t1\n" in compose.do(*inside, f"cat /proc/{orphan}/status; kill {orphan}")
    wait_for(lambda: str(orphan) not in compose.do(*inside, "ls /proc").split(), "it reaped")


def test_a_node_that_still_waits_for_its_coordinator_obeys_sigterm(engine):
    words = ["docker", "run", "--detach", IMAGE, "paceline", "node", "--coord", "127.0.0.1:7400"]
    container = engine.do(*words, "--", "fashion-mnist").strip()
    wait_for(lambda: "waiting" in engine.ask("docker", "logs", container).stderr, "it wait")
    engine.do("docker", "kill", "--signal", "TERM", container)
    assert engine.do("docker", "wait", container) == "0\n"


def test_a_frozen_node_is_unhealthy(engine, compose):
    compose.variables["TRAINER"] = "sleep infinity"
    compose.do("up", "--wait", "--scale", "node=1")
    (node,) = compose.containers("node")
    engine.do("sh", "-c", f"kill -STOP {engine.inspect(node)['State']['Pid']}")
    wait_for(lambda: engine.inspect(node)["State"]["Health"]["FailingStreak"], "a check fail")


def test_a_job_needs_no_dev_shm(engine):
    words = ["paceline", "run", "--workers-per-node", 2, "--", "fashion-mnist", "--epochs", 1]
    assert accuracy(engine.do("docker", "run", "--rm", "--ipc", "none", IMAGE, *words)) > 0.8


def test_python_finds_the_package_and_its_library(engine):
    script = """if True:
        import paceline, paceline._binding.abi, pip
        print(paceline.__version__)"""
    inside = ["docker", "run", "--rm", IMAGE, "python"]
    version = engine.do(*inside, "-c", script).strip()
    assert version in engine.do(*inside, "-m", "paceline", "--version").split()


def test_the_gpu_file_merges_into_one_node_with_every_gpu(compose):
    files = ["--file", "compose.yaml", "--file", "compose.gpu.yaml"]
    node = json.loads(compose.do(*files, "config", "--format", "json"))["services"]["node"]
    assert node["command"][-4:] == ["--gpus", "all", "--", "fashion-mnist-gpu"]
    assert node["build"]["args"]["CUDA"] == "ON"
    assert node["build"]["args"]["BASE_IMAGE"].startswith("nvidia/cuda:")
    assert node["deploy"]["replicas"] == 1
    (devices,) = node["deploy"]["resources"]["reservations"]["devices"]
    assert (devices["driver"], devices["count"]) == ("nvidia", -1)


@pytest.fixture
def in_bucket(engine):
    folder = engine.lab.folder / "s3-image"
    folder.mkdir()
    shutil.copy(WEED, folder)
    (folder / "Dockerfile").write_text("FROM test-base\nCOPY weed /usr/bin/\n")
    engine.do("docker", "build", "--tag", "test-s3", folder, deadline=BUILD_DEADLINE)
    made = Compose(engine, S3_IMAGE="test-s3", TRAINER=" ".join(ENDLESS))
    made.words += ["--file", "compose.bucket.yaml"]
    made.asker, made.place = "node", ["--dir", "s3://jobs/example"]
    yield made
    print(made.log("node"))
    made.do("down", "--volumes", "--timeout", 0)


def test_a_job_in_a_bucket_outlives_every_container(engine, in_bucket):
    in_bucket.do("up", "--detach", deadline=BUILD_DEADLINE)
    in_bucket.wait_training(2)
    name = re.findall(r"(\w+) coordinates the job", in_bucket.log("node"))[-1]
    engine.do("docker", "rm", "--force", name)
    wait_event(in_bucket, "coordinator_restarted")
    step = in_bucket.wait_training(1)["step"]
    in_bucket.do("down")
    in_bucket.do("up", "--detach", "--scale", "node=3")
    in_bucket.wait_training(3)
    assert resumed_step(in_bucket.log("node")) >= step
    assert not [event for event in in_bucket.events() if event["kind"] == "state_lost"]
