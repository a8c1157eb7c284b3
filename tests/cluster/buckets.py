"""A real S3 server, SeaweedFS, in a network namespace that has no way out."""

import datetime
import json
import shutil
import subprocess
import sys
import uuid
from pathlib import Path

from harness import wait_for
from network import AS_ROOT, Host

HERE = Path(__file__).parent
WEED = shutil.which("weed", path=HERE.parents[1] / "build/tools/seaweedfs/bin") or shutil.which(
    "weed"
)
SERVER_PORT = 8333
KEY, SECRET, WEB_TOKEN = "LASTINGKEY", "lasting/secret+0123456789", "web.secret.token"
KEYS = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}


def temporary_keys(expiry):
    """They follow from the second at which they expire, which is a part of the id."""
    return {
        "AccessKeyId": f"TEMP{expiry}",
        "SecretAccessKey": f"temporary-secret-{expiry}",
        "SessionToken": f"secret-token/{expiry}+{'x' * 1500}",
        "Expiration": datetime.datetime.fromtimestamp(
            int(expiry), datetime.timezone.utc
        ).isoformat(),
    }


class Server:
    def __init__(self, lab):
        self.lab = lab
        self.host = Host(lab, ["unshare"] if AS_ROOT else ["unshare", "--map-root-user"])
        self.host.do("ip link set lo up")
        flags = ["-dir=/tmp", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-admin.ui=false"]
        flags += ["-webdav=false", "-master.telemetry=false", "-master.volumeSizeLimitMB=1000"]
        # Its parts meet at fixed names in /tmp, so it gets a /tmp of its own.
        script = 'exec 3<"$1"; mount --bind "$0" /tmp; shift; exec /proc/self/fd/3 mini "$@"'
        apart = ["unshare", "--mount", "sh", "-ec", script, lab.folder]
        lab.start(*self.host.enter, *apart, WEED, *flags, **KEYS)
        wait_for(self._is_ready, "the S3 server take an object")

    def _is_ready(self):
        code = "s3.create_bucket(Bucket='jobs'); "
        # The first such object makes the server's volumes, which takes long.
        code += "s3.put_object(Bucket='jobs', Key='ready', Body=bytes(2**20))"
        try:
            return self.boto(code) is None
        except subprocess.CalledProcessError:
            return False

    def boto(self, code, **variables):
        """Runs Python with boto3's client `s3`, and returns what it assigns to `result`."""
        script = f"""
import boto3, json, pathlib, sys
s3, result = boto3.client("s3", endpoint_url="http://127.0.0.1:{SERVER_PORT}"), None
globals().update(json.loads(sys.argv[1]))
{code}
print(json.dumps(result))"""
        words = [*self.host.enter, sys.executable, "-c", script, json.dumps(variables, default=str)]
        environment = self.lab.environment(KEYS | {"HOME": self.lab.folder, "no_proxy": "*"})
        return json.loads(subprocess.check_output(words, env=environment))


class Bucket:
    """One test's prefix. It moves the lab's processes into the server's namespace, where every
    endpoint is that of bucket_front.py."""

    def __init__(self, lab, server):
        self.lab, self.server, self.folder = lab, server, lab.folder / "front"
        self.prefix = f"{uuid.uuid4().hex[:8]}/a jöb+[1]&=%41"
        self.place = f"s3://jobs/{self.prefix}"
        self.folder.mkdir()
        self.certificate = self.folder / "certificate.pem"
        words = (
            "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
        )
        words += " -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
        subprocess.run(words.split(), cwd=self.folder, check=True, capture_output=True)
        self.set_rules()
        lab.near_coord = server.host.enter
        lab.start(*lab.near_coord, sys.executable, HERE / "bucket_front.py", self.folder)
        wait_for((self.folder / "ports").exists, "the bucket's front listen")
        plain, secure = (self.folder / "ports").read_text().split()
        self.url, self.tls_url = f"http://127.0.0.1:{plain}", f"https://127.0.0.1:{secure}"
        lab.variables |= KEYS | {"HOME": str(lab.folder), "AWS_ENDPOINT_URL": self.url}
        lab.variables["no_proxy"] = "*"
        lab.variables["AWS_EC2_METADATA_SERVICE_ENDPOINT"] = self.url

    def set_rules(self, **rules):
        (self.folder / "rules.tmp").write_text(json.dumps(rules))
        (self.folder / "rules.tmp").rename(self.folder / "rules.json")

    def requests(self):
        return (self.folder / "requests").read_text().splitlines()

    def faults(self):
        return {each.name.split("-")[1] for each in self.folder.glob("fault-*")}

    def _boto(self, code, **variables):
        listing = """
pages = s3.get_paginator("list_objects_v2").paginate(Bucket="jobs", Prefix=prefix)
names = [each["Key"][len(prefix):] for page in pages for each in page.get("Contents", [])]
"""
        return self.server.boto(listing + code, prefix=f"{self.prefix}/", **variables)

    def names(self):
        return self._boto("result = names")

    def uploads(self):
        return self._boto("""
found = s3.list_multipart_uploads(Bucket="jobs").get("Uploads", [])
result = [each["Key"] for each in found if each["Key"].startswith(prefix)]""")

    def download(self, folder):
        code = """
for name in names:
    pathlib.Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
    s3.download_file("jobs", prefix + name, f"{folder}/{name}")"""
        self._boto(code, folder=folder)
        return folder

    def upload(self, folder):
        code = """
for path in filter(pathlib.Path.is_file, pathlib.Path(folder).rglob("*")):
    s3.upload_file(str(path), "jobs", prefix + str(path.relative_to(folder)))"""
        self._boto(code, folder=folder)

    def close(self):
        self.lab.kill_everything()
        self._boto('for name in names: s3.delete_object(Bucket="jobs", Key=prefix + name)')
