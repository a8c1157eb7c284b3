"""Times saving 1 GiB to a bucket and reading it back, beside boto3, and the pause of a save."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from checkpoints import EVERY, MIB, Figures, Job
from command import make_parser, print_table, ratio, spread
from trial import Trial, new_trial

STATE_MIB, PORT = 1024, 8333
VARIABLES = {
    "AWS_ACCESS_KEY_ID": "BENCHMARK",
    "AWS_SECRET_ACCESS_KEY": "benchmark",
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{PORT}",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
BOTO = """
import boto3, sys, time
s3, path = boto3.client("s3"), sys.argv[1]
began = time.monotonic()
{}
print(time.monotonic() - began)"""


def time_boto(python: Path, code: str, path: Path) -> float:
    words = [str(python), "-c", BOTO.format(code), str(path)]
    return float(subprocess.check_output(words, env={**os.environ, **VARIABLES}))


def is_listening() -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", PORT)) == 0


def start_server(trial: Trial) -> None:
    """Its parts meet at fixed names in /tmp, so it gets a /tmp of its own."""
    weed = shutil.which("weed", path="build/tools/seaweedfs/bin") or shutil.which("weed")
    if weed is None:
        sys.exit("this needs SeaweedFS; put its `weed` on the PATH, or `micromamba`")
    (data := trial.folder / "data").mkdir()
    script = 'exec 3<"$1"; mount --bind "$0" /tmp; shift; exec /proc/self/fd/3 mini "$@"'
    flags = ["-dir=/tmp", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-admin.ui=false"]
    flags += ["-webdav=false", "-master.telemetry=false", "-master.volumeSizeLimitMB=2000"]
    trial.start("unshare", "--mount", "sh", "-ec", script, data, weed, *flags, **VARIABLES)
    trial.wait_for(is_listening, "the server listened")


def time_job(build: Path, place: str | None, figures: Figures) -> None:
    with new_trial(signal.SIGKILL) as trial:
        trial.variables |= VARIABLES
        trial.variables["PACELINE_CHECKPOINT_DIR"] = place or str(trial.folder / "volume")
        job = Job(trial, build, 1, STATE_MIB, 1)
        job.start(EVERY)
        job.time_save(EVERY, figures)


def time_reading(build: Path, place: str) -> float:
    words = [str(build / "paceline"), "checkpoint", "verify", "--dir", place]
    began = time.monotonic()
    subprocess.run(words, env={**os.environ, **VARIABLES}, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began


def main() -> None:
    options = make_parser("bucket", __doc__, runs=5).parse_args()
    python = options.build.parent / "venv/bin/python"
    bucket: Figures = defaultdict(list)
    folder: Figures = defaultdict(list)
    with new_trial(signal.SIGKILL) as server:
        start_server(server)
        file = server.folder / "file"
        with file.open("wb") as output:
            output.writelines(os.urandom(MIB) for _ in range(STATE_MIB))
        upload, download = (
            's3.upload_file(path, "jobs", "a")',
            's3.download_file("jobs", "a", path)',
        )
        # The server makes its volumes during the first upload.
        time_boto(python, f's3.create_bucket(Bucket="jobs"); {upload}', file)
        for run in range(options.runs):
            print(f"== run {run + 1} of {options.runs}", file=sys.stderr)
            bucket["upload"].append(time_boto(python, upload, file))
            time_job(options.build, f"s3://jobs/{run}", bucket)
            time_job(options.build, None, folder)
            bucket["download"].append(time_boto(python, download, Path(os.devnull)))
            bucket["read"].append(time_reading(options.build, f"s3://jobs/{run}"))
    rows = []
    for title, ours, theirs in ("Saving", "save", "upload"), ("Reading", "read", "download"):
        speeds = [[STATE_MIB / each for each in bucket[key]] for key in (ours, theirs)]
        rows.append([f"{title}, MiB/s, beside boto3", *map(spread, speeds), ratio(*speeds)])
    pauses = [[1000 * each for each in its["pause"]] for its in (bucket, folder)]
    rows.append(["Pause, ms, beside a folder", *map(spread, pauses), ratio(*pauses)])
    print_table(["1 GiB", "Paceline with a bucket", "The other", "Ratio"], rows)


if __name__ == "__main__":
    main()
