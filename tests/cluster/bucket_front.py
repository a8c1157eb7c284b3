"""Stands in front of the S3 server, in its network namespace: bucket_front.py FOLDER

It passes requests on, and spoils them as FOLDER/rules.json says. It also stands for the services
that hand out temporary keys, whose signatures it checks with botocore. It notes each request in
FOLDER/requests, and its own two ports in FOLDER/ports.
"""

import base64
import hashlib
import http.client
import json
import random
import re
import ssl
import sys
import threading
import time
import uuid
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from buckets import KEY, SECRET, SERVER_PORT, WEB_TOKEN, temporary_keys

FOLDER = Path(sys.argv[1])
CHANCE = random.Random(1)
SIGNATURE = re.compile(r"Credential=(\w+)/\d+/([\w-]+)/(\w+)/.*SignedHeaders=(.*), Signature=(\w+)")
PASSED_HEADERS = {"Range", "If-Match", "If-None-Match"}


def rules():
    return json.loads((FOLDER / "rules.json").read_text())


def error(code, more=""):
    return f"<Error><Code>{code}</Code><Message>no</Message>{more}</Error>".encode()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def answer(self, status, body, **headers):
        self.send_response_only(status)
        for name, value in {"Date": formatdate(usegmt=True), **headers}.items():
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        self.wfile.write(body)

    def signer_of(self, body):
        """The key and the region of a request whose signature is right."""
        key, region, service, names, given = SIGNATURE.search(
            self.headers["Authorization"]
        ).groups()
        keys = temporary_keys(key[4:]) if key != KEY else {"SecretAccessKey": SECRET}
        headers = {name: self.headers[name] for name in names.split(";")}
        request = AWSRequest(self.command, f"http://{headers['host']}{self.path}", headers)
        request.context["timestamp"] = headers["x-amz-date"]
        signer = S3SigV4Auth(Credentials(key, keys["SecretAccessKey"]), service, region)
        text = signer.string_to_sign(request, signer.canonical_request(request))
        assert signer.signature(text, request) == given
        assert headers.get("x-amz-security-token") == keys.get("SessionToken")
        if service == "s3" and body:
            assert base64.b64decode(headers["content-md5"]) == hashlib.md5(body).digest()
        else:
            assert headers["x-amz-content-sha256"] == hashlib.sha256(body).hexdigest()
        return key, region

    def hand_out_keys(self, body):
        keys = temporary_keys(int(time.time()) + rules().get("life", 3600))
        form = {name: each[0] for name, each in parse_qs(body.decode()).items()}
        if self.path == "/latest/api/token":
            return self.answer(200, WEB_TOKEN.encode())
        if self.path.endswith("security-credentials/"):
            return self.answer(200, b"trainer")
        shown = [self.headers["Authorization"], self.headers["x-aws-ec2-metadata-token"]]
        if form.get("Action") == "AssumeRole":
            self.signer_of(body)
        elif WEB_TOKEN not in (*shown, form.get("WebIdentityToken")):
            return self.answer(403, b"")
        if not (action := form.get("Action")):
            return self.answer(200, json.dumps(keys | {"Token": keys.pop("SessionToken")}).encode())
        text = "".join(f"<{name}>{value}</{name}>" for name, value in keys.items())
        for name in "Credentials", f"{action}Result", f"{action}Response":
            text = f"<{name}>{text}</{name}>"
        return self.answer(200, text.encode())

    def pass_on(self, body, given):
        path, headers = self.path, dict(self.headers)
        headers.pop("Expect", None)
        if given.get("ignores_conditions"):
            headers = {name: each for name, each in headers.items() if not name.startswith("If-")}
        if "page" in given and "list-type" in path:
            path += f"&max-keys={given['page']}"
        if path != self.path or "x-amz-security-token" in self.headers:
            kept = {name: each for name, each in headers.items() if name in PASSED_HEADERS}
            request = AWSRequest(self.command, f"http://127.0.0.1:{SERVER_PORT}{path}", kept, body)
            S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(request)
            headers = dict(request.headers)
        server = http.client.HTTPConnection("127.0.0.1", SERVER_PORT)
        server.request(self.command, path, body, headers)
        response = server.getresponse()
        return response.status, response.read(), dict(response.headers)

    def refusal(self, body, given):
        key, region = self.signer_of(body)
        if key != KEY and int(key[4:]) < time.time() + given.get("ahead", 0):
            return 400, error("ExpiredToken"), {}
        if region != given.get("region", region):
            more = f"<Region>{given['region']}</Region>"
            return 400, error("AuthorizationHeaderMalformed", more), {}
        if "skew" in given:
            date = formatdate(time.time() + given["skew"], usegmt=True)
            return 403, error("RequestTimeTooSkewed"), {"Date": date}
        return None

    def serve(self):
        body, given = self.rfile.read(int(self.headers.get("Content-Length", 0))), rules()
        with (FOLDER / "requests").open("a") as file:
            print(self.command, self.path, file=file)
        if self.path == "/" or self.path.startswith(("/latest/", "/container")):
            return self.hand_out_keys(body)
        while re.search(rules().get("hold", "^$"), self.path):
            (FOLDER / "holding").touch()
            time.sleep(0.05)
        is_spoilt = CHANCE.random() < given.get("rate", 0) and re.search(
            given.get("only", ""), self.path
        )
        fault = CHANCE.choice(given["faults"]) if is_spoilt else ""
        if fault:
            (FOLDER / f"fault-{fault}-{uuid.uuid4().hex}").touch()
        if fault in ("500", "503"):
            return self.answer(int(fault), error("SlowDown" if fault == "503" else "InternalError"))
        if fault == "late" and self.command == "POST" and "uploadId" in self.path:
            return self.answer(200, b"  " + error("InternalError"))
        refusal = self.refusal(body, given)
        if fault == "damage" and body and self.command == "PUT":
            body = bytes([body[0] ^ 1]) + body[1:]
        status, text, headers = (
            refusal or (fault != "away" and self.pass_on(body, given)) or [0] * 3
        )
        if fault == "lost once" and self.command == "PUT" and status == 200:
            fault = "lost"
        if fault in ("away", "lost"):
            self.close_connection = True
            return None
        return self.answer(status, text, **headers)

    do_GET = do_PUT = do_POST = do_DELETE = serve


def main():
    plain, secure = (ThreadingHTTPServer(("", 0), Handler) for _ in range(2))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(FOLDER / "certificate.pem", FOLDER / "key.pem")
    secure.socket = context.wrap_socket(secure.socket, server_side=True)
    threading.Thread(target=secure.serve_forever).start()
    (FOLDER / "ports.tmp").write_text(f"{plain.server_port} {secure.server_port}")
    (FOLDER / "ports.tmp").rename(FOLDER / "ports")
    plain.serve_forever()


main()
