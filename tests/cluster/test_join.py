"""A job in a place, whose machines come and go. A bucket is on a real S3 server."""

import shutil
import signal
import time

import pytest
from harness import TRIPWIRED, nodes_of, pids_of, wait_for
from machines import Job
from network import Network

EVERY_PLACE = pytest.mark.parametrize(
    "job", ["bucket", pytest.param("folder", marks=pytest.mark.full)], indirect=True
)


@pytest.fixture
def job(request, lab):
    if getattr(request, "param", "bucket") == "folder":
        return Job(lab, lab.folder / "place")
    return Job(lab, request.getfixturevalue("bucket").place)


@pytest.fixture
def hosts(lab, bucket, job):
    """Three machines with a key, which find their own addresses. Commands run beside the bucket."""
    network = Network(lab, bucket.server.host)
    bucket.url = bucket.url.replace("127.0.0.1", network.address_of_switch())
    lab.variables |= {"AWS_ENDPOINT_URL": bucket.url, "PACELINE_KEY": str(lab.keygen("job.key"))}
    yield [network.add_host() for _ in range(3)]
    network.close()


@pytest.mark.parametrize("job", ["folder"], indirect=True)
def test_machines_that_may_not_share_the_folder_never_train_apart(lab, job, hosts):
    refused = job.join("a", on=hosts[0].enter).process.wait(1)
    assert "this machine's own disk" in refused.err
    assert not job.terms()
    job.start("bc", hosts)
    job.finish("b", "c")


def cut(host, others):
    for other in others:
        host.drop_from(other)
        other.drop_from(host)


@pytest.mark.sample
@pytest.mark.parametrize("job", ["bucket", "folder"], indirect=True)
def test_the_coordinators_machine_is_lost_with_its_disk(lab, job):
    job.settings["map_every"] = 7
    a, _, _ = job.start("abc")
    before = lab.wait_checkpoint(20)
    a.lose()
    after = job.wait_training("b", "c")
    assert pids_of(after)["b.0"] == pids_of(before)["b.0"]
    job.finish("b", "c")
    assert "has taken over" in lab.events("coordinator_restarted")[0]["text"]
    assert "at step 20" in lab.events("checkpoint")[0]["text"], "history outlasts it"


def test_it_is_lost_during_a_save(lab, bucket, job):
    a, _, _ = job.start("abc")
    bucket.set_rules(hold=r"\.safetensors")
    wait_for((bucket.folder / "holding").exists, "an upload begin")
    a.lose()
    bucket.set_rules()
    lab.wait_checkpoint(job.wait_training("b", "c")["step"])
    job.finish("b", "c")


@EVERY_PLACE
def test_it_is_lost_during_a_change_of_plan(lab, job):
    lab.paceline = TRIPWIRED
    a, _, _ = job.start("abc", point="mid-recovery", point_node="b", point_step=1)
    (lab.folder / "signals").write_text("".join(f"{signal.SIGSTOP:d} {pid}\n" for pid in a.pids()))
    lab.kill(pids_of(lab.status())["c.0"])
    wait_for((lab.folder / "reached-solo").exists, "b be fenced")
    a.lose()
    job.wait_training("b", "c")
    job.finish("b", "c")


@EVERY_PLACE
def test_it_is_frozen_and_comes_back(lab, job):
    a, _, _ = job.start("abc")
    a.signal(signal.SIGSTOP)
    lab.wait_checkpoint(job.wait_training("b", "c")["step"])
    a.signal(signal.SIGCONT)
    job.wait_training("a", "b", "c")
    wait_for(lambda: not a.pids("--role=coord"), "the deposed coordinator exit")
    job.finish("a", "b", "c")


@pytest.mark.parametrize("job", ["folder"], indirect=True)
def test_a_machine_that_wakes_after_the_end_does_not_begin_again(lab, job):
    a, _ = job.start("ab")
    a.signal(signal.SIGSTOP)
    job.wait_training("b")
    job.finish("b")
    a.signal(signal.SIGCONT)
    assert "has finished without this node" in a.process.wait().err
    assert a.terms() == [1]


def test_it_is_cut_off_and_comes_back(lab, job, hosts):
    """It still reaches the bucket, so the two others must outnumber it."""
    job.settings["dawdle_ms"] = 100
    job.start("abc", hosts)
    cut(hosts[0], hosts[1:])
    wait_for(lambda: job.coordinator().name != "a", "another take over")
    job.wait_training("b", "c")
    for host in hosts:
        host.heal()
    job.wait_training("a", "b", "c")
    job.finish("a", "b", "c", loses_steps=True)


def test_it_is_cut_off_from_the_bucket_too(lab, job, hosts):
    job.start("abc", hosts)
    hosts[0].drop()
    job.wait_training("b", "c")
    hosts[0].heal()
    job.wait_training("a", "b", "c")
    job.finish("a", "b", "c")


@pytest.mark.full
def test_a_node_that_is_cut_off_deposes_nobody(lab, bucket, job, hosts):
    job.start("abc", hosts)
    cut(hosts[2], hosts[:2])
    job.wait_training("a", "b")
    seen = len(bucket.requests())

    def renewals():
        return sum("PUT" in each and "record.json" in each for each in bucket.requests()[seen:])

    lab.do("status", "--dir", lab.dir)
    began = time.monotonic()
    wait_for(lambda: renewals() > 5 and time.monotonic() > began + 15, "a term's expiry pass")
    assert job.terms() == [1]
    job.finish("a", "b")
    job.machines["c"].process.wait()


@EVERY_PLACE
@pytest.mark.parametrize("how", ["lost", "drained"])
def test_every_machine_is_replaced_in_turn(lab, job, how):
    job.start("abc")
    names = list("abc")
    for new in "def":
        old = job.coordinator() if job.coordinator().name in "abc" else job.machines[names[0]]
        names.remove(old.name)
        if how == "lost":
            old.lose()
        else:
            old.signal(signal.SIGTERM)
            old.process.wait()
        job.join(new)
        names.append(new)
        job.wait_training(*names)
    job.finish(*"def")
    assert how == "lost" or not lab.events("node_lost")


@pytest.mark.full
@pytest.mark.parametrize("job", ["bucket", "folder"], indirect=True)
def test_all_are_lost_at_once_and_a_new_one_resumes(lab, job):
    machines = job.start("abc")
    saved = lab.wait_checkpoint(20)["checkpoint"]["step"]
    lab_pids = [pid for each in machines for pid in each.pids()]
    for pid in lab_pids:
        lab.kill(pid, signal.SIGSTOP)
    for each in machines:
        each.lose()
    complaint = lab.ask("stop", "--dir", lab.dir).stderr
    assert "no job is running" in complaint or "nothing is listening" in complaint
    stored = lab.wait_status(lambda s: "not running" in s["reason"], "that nothing runs")["step"]
    job.join("d")
    job.finish("d", loses_steps=True)
    resumed = lab.events("job_resumed")[-1]["step"]
    assert resumed >= saved
    fault = lab.events("fault")[-1]
    assert fault["lost_steps"] == max(0, stored - resumed)
    assert fault["lost_seconds"] > 9, "the wait for the old machines counts"


@EVERY_PLACE
def test_ten_start_at_the_same_moment(lab, job):
    names, job.settings["micro"] = [f"m{number}" for number in range(10)], 4
    for name in names:
        job.join(name, "--min-nodes", 10)
    job.wait_training(*names)
    assert len(lab.events("job_started")) == 1
    job.finish(*names)


@pytest.mark.sample
@EVERY_PLACE
def test_sigterm_on_every_machine_saves_to_the_place(lab, job):
    job.flags = ["--exact", "--grace", 20]
    job.settings["bulk_mib"] = 20
    machines = job.start("abc")
    reached = lab.status()["step"]
    for each in machines:
        each.signal(signal.SIGTERM)
    for each in machines:
        each.process.wait()
        shutil.rmtree(each.dir)
    status = lab.status()
    assert status["checkpoint"]["step"] == status["step"] >= reached
    lab.drop_finals()
    job.join("d")
    job.finish("d")
    assert lab.events("job_resumed")[-1]["step"] == status["step"]
    assert not lab.events("checkpoint_problem"), "new disks are the rule"


@pytest.mark.parametrize("held", [r"\.safetensors", "record"])
def test_machines_that_cannot_save_in_their_grace_period_fail(lab, bucket, job, held):
    job.flags = ["--exact", "--grace", 3]
    machines = job.start("ab")
    bucket.set_rules(hold=held)
    for each in machines:
        each.process.popen.terminate()
    for each in machines:
        assert "left without handing its work on" in each.process.wait(1).err


@pytest.mark.parametrize("job", ["folder"], indirect=True)
def test_no_machine_takes_over_a_folder_whose_mount_has_gone(lab, job):
    a, b = job.start("ab")
    lab.dir.rename(lab.folder / "mounted")
    wait_for(lambda: "mount that folder again" in b.process.err, "b miss the record")
    for each in a, b:
        each.signal(signal.SIGSTOP)
    shutil.rmtree(lab.dir, ignore_errors=True)
    (lab.folder / "mounted").rename(lab.dir)
    for each in a, b:
        each.signal(signal.SIGCONT)
    lab.wait_checkpoint(lab.wait_steps(1)["step"])
    job.finish("a", "b")
    assert job.terms() == [1]


@pytest.mark.full
@pytest.mark.parametrize("job", ["folder"], indirect=True)
def test_a_newcomer_with_other_options_leaves_the_takeover_to_a_survivor(lab, job):
    a, b, _ = job.start("abc")
    for each in a, b:
        each.signal(signal.SIGSTOP)
    a.lose()
    b.lose()
    job.join("d", "--keep", 1).process.wait(2)
    job.finish("c")


@pytest.mark.parametrize("away", [5, pytest.param(60, marks=pytest.mark.full)])
def test_steps_go_on_while_the_bucket_is_away(lab, bucket, job, away):
    job.settings["dawdle_ms"] = 2 * away + 15
    a, _ = job.start("ab")
    coord = a.process.err.split("listens on ")[1].split()[0]
    bucket.set_rules(rate=1, faults=["away"])
    until = time.monotonic() + away
    wait_for(lambda: "no fault can be handled" in a.process.err, "a write fail")

    def step():
        return int(lab.do("status", "--json", "--coord", coord).split('"step":')[1].split(",")[0])

    first = step()
    wait_for(lambda: time.monotonic() > until and step() > first + 10, "steps go on")
    reached = step()
    bucket.set_rules()
    lab.wait_checkpoint(reached)
    job.finish("a", "b")


def test_a_takeover_while_the_bucket_fails_and_loses_answers(lab, bucket, job):
    a, _, _ = job.start("abc")
    bucket.set_rules(rate=0.25, faults=["500", "503", "lost"])
    lab.wait_checkpoint(20)
    a.lose()
    job.wait_training("b", "c")
    lab.speed_up()
    job.machines["b"].process.wait()
    bucket.set_rules()
    job.finish("b", "c")
    assert bucket.faults() == {"500", "503", "lost"}


def test_a_write_whose_answer_is_lost_deposes_nobody(lab, bucket, job):
    bucket.set_rules(rate=1, faults=["lost once"], only="record.json")
    job.start("ab")
    lab.wait_checkpoint(20)
    job.finish("a", "b")
    assert job.terms() == [1]
    assert bucket.faults() == {"lost once"}


def test_credentials_expire_while_the_job_changes_hands(lab, bucket, job):
    for name in "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY":
        del lab.variables[name]
    bucket.set_rules(life=3)
    a, b, _ = job.start("abc")
    expired = time.time() + 4
    wait_for(lambda: time.time() > expired and lab.wait_steps(1), "the first keys expire")
    a.lose()
    job.wait_training("b", "c")
    job.finish("b", "c")
    assert "secret" not in a.process.err + b.process.err
    record = next(bucket.download(lab.folder / "copy").glob("coordinator/record.json"))
    assert "secret" not in record.read_text()


@pytest.mark.full
@pytest.mark.parametrize("count", [1, 8])
def test_a_steady_job_makes_fewer_than_one_request_a_second(lab, bucket, job, count):
    job.flags, job.settings["dawdle_ms"] = ["--exact"], 100
    job.start([f"m{number}" for number in range(count)])
    lab.do("checkpoint", "save", "--dir", lab.dir)
    seen, began = len(bucket.requests()), time.monotonic()
    wait_for(lambda: len(bucket.requests()) >= seen + 15, "further requests")
    assert time.monotonic() - began > 15, bucket.requests()[seen:]


@pytest.mark.parametrize("job", ["folder"], indirect=True)
@pytest.mark.parametrize("role", ["coord", "node"])
def test_a_process_that_is_killed_is_replaced(lab, job, role):
    a, _ = job.start("ab")
    before = nodes_of(lab.status())["a"]["pid"], lab.status()["coordinator"]["pid"]
    lab.kill(before[role == "coord"])
    lab.wait_status(
        lambda s: s["state"] == "running"
        and (nodes_of(s)["a"]["pid"], s["coordinator"]["pid"]) != before,
        "another process",
    )
    job.wait_training("a", "b")
    job.finish("a", "b")
