"""Headless Chromium, driven through the DevTools protocol on a pair of pipes."""

import base64
import json
import os
import select

from harness import DEADLINE, wait_for

FLAGS = [
    *("--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", "--remote-debugging-pipe"),
    # It can reach nothing but loopback.
    *("--hide-scrollbars", "--no-proxy-server", "--disable-background-networking"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.*",
]


class Browser:
    def __init__(self, lab):
        commands, self.commands = os.pipe()
        self.answers, answers = os.pipe()
        lab.start(
            *("sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >&2', "sh", "chromium-headless-shell"),
            *(*FLAGS, f"--user-data-dir={lab.folder / 'browser'}"),
            streams={"stdin": commands, "stdout": answers},
        )
        os.close(commands)
        os.close(answers)
        self.unread, self.notices, self.asked, self.tab = b"", [], 0, {}
        target = self.call("Target.createTarget", url="about:blank")["targetId"]
        self.tab = self.call("Target.attachToTarget", targetId=target, flatten=True)
        for domain in ("Runtime", "Network", "Log"):
            self.call(f"{domain}.enable")
        self.resize(1200, 900)

    def close(self):
        os.close(self.commands)
        os.close(self.answers)

    def receive(self):
        while b"\0" not in self.unread:
            assert select.select([self.answers], [], [], DEADLINE)[0], "Chromium does not answer"
            more = os.read(self.answers, 1 << 20)
            assert more, "Chromium has exited"
            self.unread += more
        message, self.unread = self.unread.split(b"\0", 1)
        return json.loads(message)

    def call(self, method, **params):
        self.asked += 1
        request = {"id": self.asked, "method": method, "params": params, **self.tab}
        os.write(self.commands, json.dumps(request).encode() + b"\0")
        while (message := self.receive()).get("id") != self.asked:
            self.notices.append(message)
        assert "error" not in message, message
        return message["result"]

    def resize(self, width, height):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)

    def open(self, url):
        assert "errorText" not in self.call("Page.navigate", url=url)
        self.wait_for("#state:not(:empty)")

    def evaluate(self, expression):
        result = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in result, result
        return result["result"].get("value")

    def texts(self, selector):
        elements = f"document.querySelectorAll({json.dumps(selector)})"
        return self.evaluate(f"[...{elements}].map((each) => each.textContent)")

    def wait_for(self, selector, part=""):
        return wait_for(
            lambda: [text or True for text in self.texts(selector) if part in text],
            f"{selector} with '{part}'",
        )

    def screenshot(self, path):
        image = self.call("Page.captureScreenshot", captureBeyondViewport=True)
        path.write_bytes(base64.b64decode(image["data"]))

    def noticed(self, method):
        return [notice["params"] for notice in self.notices if notice.get("method") == method]

    def requests(self):
        return {each["request"]["url"] for each in self.noticed("Network.requestWillBeSent")}

    def errors(self):
        logged = [each["entry"] for each in self.noticed("Log.entryAdded")]
        return self.noticed("Runtime.exceptionThrown") + [
            entry for entry in logged if entry["level"] == "error" and entry["source"] != "network"
        ]
