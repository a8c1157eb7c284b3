"""A Docker engine that nothing else uses, and that reaches no network."""

import contextlib
import json
import shutil
from pathlib import Path

from example import is_training
from harness import DEADLINE, wait_for
from machine import DEPLOY, TOOLS, Machine

BUILD_DEADLINE = 600


class Engine(Machine):
    def __init__(self, lab):
        super().__init__(lab)
        self.data = lab.folder / "data"
        self.cgroup = f"paceline-test-{lab.mark}"
        self.variables |= {
            "DOCKER_HOST": "unix:///run/engine.sock",
            "DOCKER_CONFIG": "/run/docker-client",
            # Debian 12 has no buildx, through which Compose would reach BuildKit.
            "DOCKER_BUILDKIT": "0",
            "BASE_IMAGE": "test-base",
            "BUILD_IMAGE": "test-build",
        }

    def boot(self):
        # The engine reads this machine's settings there, and writes a key.
        self.do("sh", "-ec", "[ ! -d /etc/docker ] || mount -t tmpfs tmpfs /etc/docker")
        self.daemon = self.start(
            "dockerd",
            f"--host={self.variables['DOCKER_HOST']}",
            f"--data-root={self.data}",
            f"--cgroup-parent=/{self.cgroup}",
            "--exec-opt=native.cgroupdriver=cgroupfs",
            "--log-level=warn",
        )
        self.wait_until_works(self.daemon, "docker", "info")
        for name in ("base", "build"):
            self.do("docker", "import", TOOLS / f"{name}.tar", f"test-{name}")

    def inspect(self, container):
        return json.loads(self.do("docker", "inspect", container))[0]

    def close(self):
        self.lab.close()
        # Its namespace, and with it every container, has gone once this has.
        wait_for(lambda: not has_threads(self.pid), "the machine end")
        shutil.rmtree(self.data, ignore_errors=True)
        groups = Path("/sys/fs/cgroup")
        for top in [*groups.glob(self.cgroup), *groups.glob(f"*/{self.cgroup}")]:
            for group in [*top.glob("*/"), top]:
                with contextlib.suppress(OSError):
                    group.rmdir()


def has_threads(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


class Compose:
    """deploy/compose.yaml, as a user runs it from its folder."""

    def __init__(self, engine, **variables):
        self.engine = engine
        # A developer's own deploy/.env has no say here.
        self.words = ["env", "-C", DEPLOY, "docker-compose", "--env-file", "/dev/null"]
        self.variables = {"PACELINE_PATIENCE": 100, **variables}
        self.asker, self.place = "coord", []

    def ask(self, *words):
        return self.engine.ask(*self.words, *words, **self.variables)

    def do(self, *words, deadline=DEADLINE):
        return self.engine.do(*self.words, *words, deadline=deadline, **self.variables)

    def containers(self, service):
        return self.do("ps", "--all", "--quiet", service).split()

    def paceline(self, *words):
        return self.do("exec", self.asker, "paceline", *words, *self.place)

    def status(self):
        answer = self.ask("exec", self.asker, "paceline", "status", "--json", *self.place)
        return json.loads(answer.stdout) if answer.returncode == 0 else None

    def events(self):
        return [json.loads(line) for line in self.paceline("events", "--json").splitlines()]

    def log(self, *services):
        return self.do("logs", *services)

    def wait_training(self, workers):
        """Until that many have done steps together, from now on."""

        def training(beyond):
            return is_training(status := self.status(), workers, beyond) and status

        status = wait_for(lambda: training(0), f"{workers} workers training")
        return wait_for(lambda: training(status["step"] + 10), "more steps")
