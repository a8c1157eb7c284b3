"""Where a bucket's credentials and settings come from, and what is said when they are wrong."""

import json
import shlex
import sys
import time
from pathlib import Path

import pytest
from buckets import HERE, KEY, KEYS, SECRET, SERVER_PORT, WEB_TOKEN, temporary_keys
from harness import wait_for

ROLE = "arn:aws:iam::1:role/trainer"
PRINTS_KEYS = f"""
import json, sys, time
sys.path.insert(0, {str(HERE)!r})
from buckets import temporary_keys
print(json.dumps(temporary_keys(int(time.time()) + 3) | {{"Version": 1}}))"""
LASTING = f"aws_access_key_id = {KEY}\naws_secret_access_key={SECRET}\n"


def write_home(lab, **files):
    (lab.folder / ".aws").mkdir(exist_ok=True)
    for name, text in files.items():
        (lab.folder / ".aws" / name).write_text(text, newline="")


def drop_keys(lab):
    for name in KEYS:
        del lab.variables[name]


def assert_no_secret(lab):
    texts = [each.read_bytes() for each in lab.dir.rglob("*") if each.is_file()]
    texts += [(each.out + each.err).encode() for each in lab.processes]
    for secret in SECRET, WEB_TOKEN, "temporary-secret", "secret-token":
        assert not any(secret.encode() in each for each in texts)


def use_source(lab, bucket, source):
    drop_keys(lab)
    token_file = lab.folder / "token"
    token_file.write_text(f"{WEB_TOKEN}\n")
    (lab.folder / "keys.py").write_text(PRINTS_KEYS)
    command = shlex.join([sys.executable, str(lab.folder / "keys.py")])
    role = f"[default]\nrole_arn = {ROLE}\n"
    configs = {
        "process": f"[default]\ncredential_process = {command}\n",
        "role": f"{role}source_profile = base\n[profile base]\n{LASTING}",
        "role of the instance": f"{role}credential_source = Ec2InstanceMetadata\n",
    }
    write_home(lab, config=configs.get(source, ""))
    if source == "web identity":
        lab.variables |= {"AWS_ROLE_ARN": ROLE, "AWS_WEB_IDENTITY_TOKEN_FILE": str(token_file)}
    if source == "container":
        lab.variables["AWS_CONTAINER_CREDENTIALS_FULL_URI"] = f"{bucket.url}/container"
        lab.variables["AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"] = str(token_file)


LONG = pytest.mark.full
SOURCES = ["process", "web identity", "container", "instance"]
SOURCES += [pytest.param(each, marks=LONG) for each in ("role", "role of the instance")]


@pytest.mark.parametrize("source", SOURCES)
def test_credentials_that_expire_are_renewed_and_never_shown(lab, bucket, source):
    use_source(lab, bucket, source)
    bucket.set_rules(life=3)
    process = lab.run("--exact", "--checkpoint-dir", bucket.place, hold="*:5")
    lab.wait_held("n0.0")
    lab.wait_status(lambda status: status["step"] == 5, "the first steps")
    expired_at = time.time() + 4
    wait_for(lambda: time.time() > expired_at, "the first keys expire")
    for pid in lab.live_pids():
        assert b"secret" not in Path(f"/proc/{pid}/cmdline").read_bytes()
    lab.release()
    lab.finish(process)
    assert not lab.events("checkpoint_problem")
    assert any("step-000000104" in each for each in bucket.names())
    assert_no_secret(lab)


def test_keys_that_a_tool_replaces_in_their_file_are_read_again(lab, bucket):
    def write_keys(expiry):
        values = list(temporary_keys(expiry).values())
        names = ["aws_access_key_id", "aws_secret_access_key", "aws_session_token"]
        lines = (f"{name} = {value}\n" for name, value in zip(names, values, strict=False))
        write_home(lab, credentials="[default]\n" + "".join(lines))

    drop_keys(lab)
    write_keys(first := int(time.time()) + 3600)
    process = lab.run("--exact", "--checkpoint-dir", bucket.place, hold="*:5")
    lab.wait_held("n0.0")
    write_keys(first + 3600)
    bucket.set_rules(ahead=3700)
    lab.release()
    lab.finish(process)
    assert not lab.events("checkpoint_problem")


@pytest.mark.sample
def test_files_as_an_editor_saves_them_give_the_keys_the_endpoint_and_its_authority(lab, bucket):
    drop_keys(lab)
    del lab.variables["AWS_ENDPOINT_URL"]
    config = f"""\ufeff# mine
[default]
endpoint_url = http://127.0.0.1:1
[profile  work ]
services = own
ca_bundle = ~/front/certificate.pem
s3 =
  addressing_style = path
Region = eu-west-1
; the server
[services own]
s3 =
\tendpoint_url = {bucket.tls_url}/
"""
    write_home(lab, config=config.replace("\n", " \r\n"), credentials=f"[work]\r\n{LASTING}")
    bucket.set_rules(region="eu-west-1")
    lab.finish(lab.run("--exact", "--checkpoint-dir", bucket.place, AWS_PROFILE="work"))
    assert any("step-000000104" in each for each in bucket.names())


def test_without_a_region_the_buckets_own_is_used(lab, bucket):
    bucket.set_rules(region="ap-south-1")
    lab.finish(lab.run("--exact", "--checkpoint-dir", bucket.place))


DIRECT = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{SERVER_PORT}"}
NO_KEYS = {"AWS_ACCESS_KEY_ID": ""}
MISTAKES = {
    "does not accept the access key from the environment": DIRECT | {"AWS_ACCESS_KEY_ID": "OTHER"},
    "does not accept the secret key": DIRECT | {"AWS_SECRET_ACCESS_KEY": "wrong"},
    "has no bucket missing": DIRECT | {"place": "s3://missing/job"},
    "is in the region eu-west-1, not us-west-2": {
        "AWS_REGION": "us-west-2",
        "rules": {"region": "eu-west-1"},
    },
    "seconds behind that of": {"rules": {"skew": 3600}},
    "cannot be trusted": {"tls": True},
    "does not answer": {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"},
    "is not of the form https://HOST": {"AWS_ENDPOINT_URL": f"https://me:{WEB_TOKEN}@127.0.0.1"},
    "cannot be a region": {"AWS_REGION": "x.example/"},
    "there are no AWS credentials here": NO_KEYS | {"AWS_EC2_METADATA_DISABLED": "true"},
    "lack the access key or its secret": {"AWS_SECRET_ACCESS_KEY": ""},
    "there is no AWS profile 'other'": {"AWS_PROFILE": "other"},
    "line 2 of": {"config": f"[default]\n{SECRET}\n"},
    "signs in through SSO": NO_KEYS | {"config": "[default]\nsso_session = mine\n"},
    "exited with status 3": NO_KEYS
    | {"config": f"[default]\ncredential_process = sh -c 'echo {SECRET} >&2; exit 3'\n"},
    "leads in a circle": NO_KEYS | {"config": "[default]\nrole_arn=a\nsource_profile=default\n"},
    "must be an https URL": NO_KEYS | {"AWS_CONTAINER_CREDENTIALS_FULL_URI": "http://10.77.0.9/"},
}


@pytest.mark.sample
def test_each_mistake_has_its_own_message_before_anything_starts(lab, bucket):
    for message, given in MISTAKES.items():
        variables = {name: each for name, each in given.items() if name.isupper()}
        variables |= {"AWS_ENDPOINT_URL": bucket.tls_url} if "tls" in given else {}
        bucket.set_rules(**given.get("rules", {}))
        write_home(lab, config=given.get("config", ""))
        error = (
            lab.run("--checkpoint-dir", given.get("place", bucket.place), **variables).wait(1).err
        )
        assert message in error
        assert len(error.splitlines()) == 1
        assert not lab.dir.exists()
    assert_no_secret(lab)
    words = ["coord", "--dir", lab.dir, "--checkpoint-dir", "s3://missing/job"]
    assert "has no bucket" in lab.ask(*words, **DIRECT).stderr


def test_a_place_that_cannot_work_is_refused_without_a_request(lab, bucket):
    cases = {
        "gs://jobs/a": "'gs://jobs/a' is no folder and no S3 bucket",
        "S3://jobs/a": "'S3://jobs/a' is no folder",
        "s3:/jobs/a": "'s3:/jobs/a' is no folder",
        "s3://": "a bucket's name",
        "s3://127.0.0.1:9000/jobs": "a bucket's name",
        "s3://jobs/a/../b": "leave those out",
        f"s3://jobs/{'a' * 900}": "at most 800 bytes",
    }
    for place, message in cases.items():
        assert message in lab.run("--checkpoint-dir", place).wait(2).err
    assert "needs a folder there" in lab.ask("run", "--dir", bucket.place, "--", "true").stderr
    assert not (bucket.folder / "requests").exists()


def test_a_bucket_out_of_reach_leaves_a_jobs_other_copies_to_the_commands(lab, bucket):
    lab.run("--checkpoint-dir", bucket.place).wait()
    answer = lab.ask("checkpoint", "list", "--json", "--dir", lab.dir, AWS_PROFILE="other")
    assert json.loads(answer.stdout)[0]["places"] == ["n0"]
    assert "there is no AWS profile" in answer.stderr
