"""Running tests/programs/ticker.c, and reading a job's dashboard."""

import http.client
import json
import re
import subprocess

from harness import BUILD, DEADLINE, ROOT, wait_for

TICKER = BUILD / "test-ticker"
PROMTOOL = ROOT / "build/tools/promtool"


def tick(lab, *flags, **settings):
    """A job that lasts until it is stopped, unless it is given `steps`."""
    lab.slow_down()
    return lab.run(*flags, program=[TICKER], **{"dawdle_ms": 5, **settings})


def stop(lab, *processes):
    lab.do("stop", "--dir", lab.dir)
    for process in processes:
        process.wait()


class Dashboard:
    def __init__(self, process):
        said = r"the dashboard is at (http://(.+):(\d+)/)"
        found = wait_for(lambda: re.search(said, process.err), "the dashboard's address")
        self.url, self.address = found[1], (found[2], int(found[3]))
        wait_for(lambda: self.ask("/healthz")[0] == 200, "the dashboard be healthy")

    def ask(self, path, method="GET", headers=None):
        connection = http.client.HTTPConnection(*self.address, timeout=DEADLINE)
        try:
            connection.request(method, path, headers=headers or {})
            response = connection.getresponse()
            return response.status, response.read().decode()
        finally:
            connection.close()

    def get(self, path):
        status, body = self.ask(path)
        assert status == 200, body
        return body

    def json(self, name):
        return json.loads(self.get(f"/{name}.json"))

    def metrics(self):
        """By name and labels, once Prometheus' own tool has accepted them."""
        text = self.get("/metrics")
        check = subprocess.run(
            [PROMTOOL, "check", "metrics"], input=text, capture_output=True, text=True
        )
        assert (check.returncode, check.stdout + check.stderr) == (0, ""), text
        samples = [line.rsplit(" ", 1) for line in text.split("\n")[:-1] if line[0] != "#"]
        return {name.removeprefix("paceline_"): float(value) for name, value in samples}


def report_of(lab, *where):
    """The data in the page that `paceline report` writes."""
    answer = lab.ask("report", *(where or ("--dir", lab.dir)), "report.html")
    assert answer.returncode == 0, answer.stderr
    page = (lab.folder / "report.html").read_text()
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page)[1])


def curves_of(history):
    return {
        curve["name"]: dict(zip(curve["steps"], curve["values"], strict=True))
        for curve in history["curves"]
    }
