"""What `--http` serves, and `paceline report`."""

import contextlib
import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest
from browser import Browser
from harness import PACELINE, nodes_of, pids_of, wait_for
from watching import TICKER, Dashboard, curves_of, report_of, stop, tick

HTTP = ["--http", 0]
ODD_NAME = '</script><img src=x onerror="window.ran=1">\\"\n\x1b[2J\x7f\x9b\u202e é'
ODD_WORDS = "\x1b]0;title\x07</td><script>window.ran=1</script><!-- %s%n\x9b31m"
STEERING = "\x1b\x07\x7f\x9b\u202e"


@pytest.fixture
def browser(lab):
    made = Browser(lab)
    yield made
    made.close()


def lane(worker, part):
    return f'tr[data-worker="{worker}"] {part}'


@pytest.mark.sample
def test_the_page_follows_a_job_through_a_kill_and_a_benching(lab, browser):
    run = tick(lab, *HTTP, "--patience", 1, "--checkpoint-every", 50, nodes=2, workers=2)
    dashboard = Dashboard(run)
    pids = pids_of(lab.wait_training(4, step=20))
    browser.open(dashboard.url)
    browser.wait_for("#state", "running")
    browser.wait_for("#charts h2", "Samples/s")
    assert browser.texts("#charts h2") == ["Loss", "Learning rate", "Samples/s", "twice"]
    assert browser.texts("tr[data-worker] td:first-child") == list(pids)
    assert not browser.texts("#lanes .mark.death")

    lab.kill(pids["n1.0"])
    lab.wait_event("fault")
    lab.wait_training(4)
    lab.kill(pids["n0.1"], signal.SIGSTOP)
    wait_for(lambda: "n0.1" in [e["worker"] for e in lab.events("worker_benched")], "its benching")
    lab.kill(pids["n0.1"], signal.SIGCONT)
    for worker, mark in [("n1.0", "death"), ("n0.1", "benching")]:
        browser.wait_for(lane(worker, f".mark.{mark}"))
        browser.wait_for(lane(worker, ".mark.rejoin"))
    browser.wait_for("#lanes .mark.checkpoint")
    browser.wait_for('#events [data-kind="fault"]', "Causen1.0 was killed")
    browser.wait_for("#figures div", "Learning rate0.25")
    browser.screenshot(lab.folder / "dashboard.png")
    assert len(browser.texts("#lanes .mark.death")) == 1
    lengths = "[...document.querySelectorAll('.curve')].map((line) => line.points.length)"
    assert min(browser.evaluate(lengths)) > 5
    browser.resize(400, 800)
    fits = "document.documentElement.scrollWidth <= innerWidth"
    wait_for(lambda: browser.evaluate(fits), "the page fit a telephone")

    stop(lab, run)
    wait_for(lambda: browser.texts("#state") != ["running"], "the page tell of the end")
    assert all(url.startswith((dashboard.url, "data:")) for url in browser.requests())
    assert not browser.errors()


def test_prometheus_accepts_the_metrics(lab):
    run = tick(lab, *HTTP, "--checkpoint-every", 10, nodes=2, hold="*:30", crash="n1.0:5")
    dashboard = Dashboard(run)
    dashboard.metrics()
    lab.wait_event("fault")
    lab.wait_checkpoint(30)

    def is_current(metrics):
        return metrics["step"] == 30 and metrics.get('logged{name="twice"}') == 60 and metrics

    metrics = wait_for(lambda: is_current(dashboard.metrics()), "the metrics of step 30")
    assert metrics["loss"] == pytest.approx(1 / 30)
    assert metrics["learning_rate"] == 0.25
    assert 0 < metrics["goodput_ratio"] <= 1
    assert metrics["faults_total"] == 1
    assert metrics['worker_restarts_total{node="n1",worker="n1.0"}'] == 1
    assert metrics['state{state="running"}'] == 1


@pytest.mark.sample
def test_text_from_users_stays_text(lab, browser):
    odd = {"metric": ODD_NAME, "last_words": ODD_WORDS}
    run = tick(lab, *HTTP, "--max-restarts", 0, workers=2, fail="n0.1:5", **odd)
    dashboard = Dashboard(run)
    assert "</td><script>window.ran=1</script><!-- %s%n" in lab.wait_event("fault")["cause"]
    lab.wait_status(lambda s: ODD_NAME in s["metrics"], "the metric")

    label = ODD_NAME.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
    assert wait_for(lambda: dashboard.metrics().get(f'logged{{name="{label}"}}'), "it") == 7
    wait_for(lambda: ODD_NAME in curves_of(dashboard.json("history")), "its curve")
    assert ODD_NAME in report_of(lab)["status"]["metrics"]
    for url in [dashboard.url, (lab.folder / "report.html").as_uri()]:
        browser.open(url)
        browser.wait_for("#charts h2", ODD_NAME)
        browser.wait_for("#events td", "<script>window.ran=1</script>")
        browser.wait_for("#notices div", "<script>window.ran=1</script>")
        assert browser.evaluate("[window.ran, document.images.length]") == [None, 0]
        assert len(browser.texts("script")) == 2
        browser.call("Page.navigate", url="about:blank")
        wait_for(lambda: not browser.texts("#state"), "the page go")
    assert not browser.errors()

    for words in [["status"], ["events"], ["status", "--json"], ["events", "--json"]]:
        shown = lab.do(*words, "--dir", lab.dir)
        assert "window.ran=1" in shown
        assert not set(shown) & set(STEERING)
    assert ODD_WORDS in lab.do("logs", "--dir", lab.dir)
    screen, terminal = os.openpty()
    lab.start(PACELINE, "logs", "--dir", lab.dir, streams={"stdout": terminal}).wait()
    with open(screen, "rb", buffering=0) as reader, open(terminal, "wb"):
        shown = reader.read(4096).decode()
    assert "window.ran=1" in shown
    assert not set(shown) & set(STEERING)


def test_the_last_words_of_a_failed_job_do_not_steer_the_terminal(lab):
    tick(lab, "--max-restarts", 0, fail="n0.0:5", last_words=ODD_WORDS).wait(1)
    shown = lab.do("status", "--dir", lab.dir)
    assert "window.ran=1" in shown.split("\n")[0]
    assert not set(shown) & set(STEERING)


def test_the_server_only_reads_and_only_for_its_own_name(lab):
    dashboard = Dashboard(tick(lab, *HTTP))
    assert dashboard.address[0] == "127.0.0.1"
    assert dashboard.ask("/healthz") == (200, "ok\n")
    assert dashboard.ask("/", "HEAD") == (200, "")
    assert dashboard.ask("/", "POST") == (405, "the dashboard is read-only; use GET\n")
    assert dashboard.ask("/../job.db")[0] == 404
    assert dashboard.ask("/status.json", headers={"Host": "localhost:9"})[0] == 200
    assert dashboard.ask("/status.json", headers={"Host": "elsewhere.example"})[0] == 403
    assert dashboard.json("status").keys() == lab.status().keys()


def test_a_port_that_is_taken_is_an_error_with_a_remedy(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        run = tick(lab, "--http", taken.getsockname()[1]).wait(1)
    assert "Address already in use; give --http another address" in run.err


def test_the_dashboard_keeps_its_port_when_the_coordinator_restarts(lab):
    run = tick(lab, *HTTP)
    dashboard = Dashboard(run)
    before = lab.wait_training(1, step=5)["coordinator"]["pid"]
    lab.kill(before)

    def is_back():
        with contextlib.suppress(OSError):
            status, body = dashboard.ask("/status.json")
            return status == 200 and json.loads(body)["coordinator"]["pid"] != before

    wait_for(is_back, "the new coordinator answer")


def test_stuck_clients_hold_up_nothing(lab):
    """Some say nothing, some half a request, and some never read. All stay for longer than the
    silence after which nodes and coordinator give each other up."""
    run = tick(lab, *HTTP, nodes=2, more_metrics=90)
    dashboard = Dashboard(run)
    before = lab.wait_training(2, step=100)
    request = b"GET /history.json HTTP/1.1\r\nHost: localhost\r\n\r\n"
    with contextlib.ExitStack() as clients:
        for index in range(150):
            client = clients.enter_context(socket.socket())
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.connect(dashboard.address)
            client.sendall([b"", request[:20], request * 200][index % 3])
        until = time.monotonic() + 7
        after = lab.wait_status(lambda s: time.monotonic() > until, "the silence pass")
    assert after["step"] > before["step"]
    assert after["plan"] == before["plan"]
    assert after["faults"] == 0
    assert {node["state"] for node in nodes_of(after).values()} == {"up"}
    assert dashboard.ask("/healthz")[0] == 200


def test_a_report_is_the_same_from_afar_and_after_the_end(lab):
    lab.slow_down()
    coord = lab.coord()
    node = lab.node(coord.address, "a", program=[TICKER], dawdle_ms=1, steps=30, hold="a.0:20")
    expected = {step: 2 * step for step in range(1, 31)}

    def from_afar():
        return curves_of(report_of(lab, "--coord", coord.address)["history"]).get("twice", {})

    seen = wait_for(lambda: 19 in (curve := from_afar()) and curve, "step 19")
    assert seen.items() <= expected.items()
    lab.release()
    coord.wait()
    node.wait()
    report = report_of(lab)
    curves = curves_of(report["history"])
    assert report["status"]["state"] == "finished"
    assert curves["twice"] == expected
    assert curves["loss"] == pytest.approx({step: 1 / step for step in expected})
    assert set(curves["lr"].values()) == {0.25}


@pytest.mark.full
def test_history_stays_bounded_over_a_million_steps(lab):
    run = tick(lab, *HTTP, slots=1, steps=1_000_000, unsteered=1)
    early = lab.wait_training(1, step=100_000)
    pids = [early["coordinator"]["pid"], nodes_of(early)["n0"]["pid"], pids_of(early)["n0.0"]]

    def resident():
        return [int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 for pid in pids]

    before = resident()
    wait_for(lambda: lab.status()["step"] > 900_000, "step 900,000", deadline=1200)
    assert all(now < then + 2**21 for then, now in zip(before, resident(), strict=True))
    run.wait()
    curves = curves_of(report_of(lab)["history"])
    assert all(len(curve) <= 512 for curve in curves.values())
    assert len(curves["twice"]) > 200
    assert curves["twice"][1_000_000] == 2_000_000
    assert (lab.dir / "job.db").stat().st_size < 2**20
