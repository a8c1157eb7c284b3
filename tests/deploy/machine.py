"""A machine for other people's daemons: its own network, processes, /run and host name.

The kernel ends all that runs on it with its first process, which the lab started.
"""

import os
import subprocess
from pathlib import Path

from harness import BUILD, DEADLINE, ROOT, wait_for

DEPLOY = ROOT / "deploy"
TOOLS = ROOT / "build/deploy"
PATH = f"{BUILD}:{TOOLS}/conda/bin:{os.environ['PATH']}:/usr/sbin:/sbin"

BOOT = """
    mount -t tmpfs tmpfs /run
    mount -t tmpfs tmpfs /dev/shm
    printf '127.0.0.1 localhost\n127.0.1.1 a\n10.77.0.2 b\n' >/run/hosts
    mount --bind /run/hosts /etc/hosts
    hostname a
    ip link set lo up
    echo ready
    sleep infinity & wait"""

# Each host's own name is a loopback address there, as on Debian.
SECOND_HOST = """
    ip netns add b
    ip link add eth0 type veth peer name eth0 netns b
    ip address add 10.77.0.1/24 dev eth0
    ip link set eth0 up
    ip -n b address add 10.77.0.2/24 dev eth0
    ip -n b link set eth0 up
    ip -n b link set lo up
    printf '127.0.0.1 localhost\n127.0.1.1 b\n10.77.0.1 a\n' >/run/hosts-b"""
ON_B = 'mount --bind /run/hosts-b /etc/hosts; hostname b; exec "$@"'


class Machine:
    def __init__(self, lab):
        assert os.geteuid() == 0, "these tests need root; run scripts/test-deploy"
        self.lab = lab
        self.variables = {"PATH": PATH}
        spaces = ["--net", "--mount", "--uts", "--ipc", "--pid"]
        words = ["unshare", *spaces, "--mount-proc", "--kill-child", "bash", "-ec", BOOT]
        boot = lab.start(*words, **self.variables)
        wait_for(lambda: boot.out or boot.popen.poll() is not None, "the machine boot")
        assert boot.out == "ready\n", boot.err
        self.pid = Path(f"/proc/{boot.pid}/task/{boot.pid}/children").read_text().strip()
        self.enter = ["nsenter", "--target", self.pid, *spaces, "env", "-C", lab.folder]

    def add_host_b(self):
        """Returns what runs a command there. It shares the files and the process ids."""
        self.do("sh", "-ec", SECOND_HOST)
        return ["nsenter", "--net=/run/netns/b", "unshare", "-m", "-u", "sh", "-ec", ON_B, "-"]

    def start(self, *words, **variables):
        return self.lab.start(*self.enter, *words, **{**self.variables, **variables})

    def ask(self, *words, text=None, deadline=DEADLINE, **variables):
        return subprocess.run(
            [str(word) for word in (*self.enter, *words)],
            env=self.lab.environment({**self.variables, **variables}),
            input=text or "",
            capture_output=True,
            text=True,
            timeout=deadline,
        )

    def do(self, *words, **settings):
        answer = self.ask(*words, **settings)
        assert answer.returncode == 0, answer.stdout + answer.stderr
        return answer.stdout

    def wait_until_works(self, daemon, *words):
        def works():
            assert daemon.popen.poll() is None, daemon.err
            return self.ask(*words).returncode == 0

        wait_for(works, f"{words[0]} succeed")
