"""The manifests in deploy/, before Kubernetes' own API server. No kubelet runs their pods."""

import json

import pytest
from example import ENDLESS, accuracy
from harness import Lab, wait_for
from machine import DEPLOY, Machine

MANIFESTS = (DEPLOY / "kubernetes.yaml").read_text()
KUBECTL = [
    "kubectl",
    "--server=https://127.0.0.1:6443",
    "--certificate-authority=/run/certificates/apiserver.crt",
    "--token=secret",
    "--kubeconfig=/dev/null",
    "--cache-dir=/run/cache",
]
STRICTLY = ["--validate=strict", "--warnings-as-errors", "--filename=-"]


def start_api_server(machine):
    script = "openssl genrsa -out /run/key; echo secret,tester,1,system:masters >/run/tokens"
    machine.do("sh", "-ec", script)
    etcd = "http://127.0.0.1:2379"
    urls = [f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"]
    machine.start("etcd", "--data-dir=/run/etcd", *urls)
    server = machine.start(
        "kube-apiserver",
        f"--etcd-servers={etcd}",
        "--bind-address=127.0.0.1",
        "--advertise-address=10.77.0.1",
        "--service-cluster-ip-range=10.78.0.0/24",
        "--cert-dir=/run/certificates",
        "--token-auth-file=/run/tokens",
        "--service-account-issuer=test",
        "--service-account-key-file=/run/key",
        "--service-account-signing-key-file=/run/key",
    )
    machine.wait_until_works(server, *KUBECTL, "get", "--raw=/readyz")
    machine.wait_until_works(server, *KUBECTL, "create", "serviceaccount", "default")
    level = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
    machine.do(*KUBECTL, "label", "namespace", "default", *level)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("kubernetes") / "lab")
    try:
        machine = Machine(lab)
        start_api_server(machine)
        yield machine
    finally:
        lab.close()


@pytest.fixture(scope="module")
def sets(cluster):
    """The StatefulSets by role, as the server has stored them."""
    cluster.do(*KUBECTL, "apply", *STRICTLY, text=MANIFESTS)
    items = json.loads(cluster.do(*KUBECTL, "get", "statefulsets", "--output=json"))["items"]
    return {item["spec"]["template"]["metadata"]["labels"]["role"]: item["spec"] for item in items}


@pytest.mark.parametrize("role", ["coord", "node"])
def test_the_server_takes_the_pods_and_claims_that_a_controller_would_make(cluster, sets, role):
    """It checks a StatefulSet's mounts and claims only then."""
    (claim,) = sets[role]["volumeClaimTemplates"]
    pod = json.loads(json.dumps(sets[role]["template"])) | {"apiVersion": "v1", "kind": "Pod"}
    name = claim["metadata"]["name"]
    pod["metadata"]["name"] = role
    pod["spec"]["volumes"].append({"name": name, "persistentVolumeClaim": {"claimName": name}})
    for each in (claim, pod):
        assert "created" in cluster.do(*KUBECTL, "create", *STRICTLY, text=json.dumps(each))


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("readinessProbe", "readynessProbe", "unknown field"),
        ("podManagementPolicy: Parallel", "podManagementPolicy: Together", "Invalid value"),
        ("runAsNonRoot: true", "runAsNonRoot: false", "would violate PodSecurity"),
    ],
)
def test_the_server_refuses_a_mistake(cluster, right, wrong, complaint):
    text = MANIFESTS.replace(right, wrong).replace("name: paceline-", "name: other-")
    answer = cluster.ask(*KUBECTL, "create", "--dry-run=server", *STRICTLY, text=text)
    assert answer.returncode != 0
    assert complaint in answer.stderr


@pytest.fixture(scope="module")
def job_pod(cluster):
    cluster.do(*KUBECTL, "apply", *STRICTLY, text=(DEPLOY / "kubernetes-job.yaml").read_text())
    job = json.loads(cluster.do(*KUBECTL, "get", "job", "paceline", "--output=json"))
    assert "completions" not in job["spec"]
    return job["spec"]["template"] | {"apiVersion": "v1", "kind": "Pod"}


def test_the_server_takes_the_jobs_pod(cluster, job_pod):
    job_pod["metadata"]["name"] = "of-the-job"
    assert "created" in cluster.do(*KUBECTL, "create", *STRICTLY, text=json.dumps(job_pod))


def test_the_jobs_pod_succeeds_only_if_the_job_has_ended(lab, machine, job_pod):
    command = job_pod["spec"]["containers"][0]["command"]
    pod = machine.start("sh", "-c", 'echo $$; exec "$@"', "-", *command, *ENDLESS, PLACE="evicted")
    wait_for(lambda: "loss" in pod.err, "a step")
    machine.do("sh", "-c", f"kill {pod.out.split()[0]}")
    assert "saved a checkpoint" in pod.wait(143).err
    pod = machine.start(*command, "fashion-mnist", "--epochs", 1, PLACE="whole")
    assert accuracy(pod.wait().out) > 0.8
