"""A scheduler for one job, for the mini cluster test. It uses nothing but the documented API.

It prints each step, and takes the next when it has read a line, so that the test can break things
between any two. Its only state is a journal of where it has placed the job.
"""

import json
import ssl
import sys
import threading
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PLAN = json.loads(sys.argv[1])
JOURNAL = Path(PLAN["journal"])
TRUST = ssl.create_default_context(cafile=PLAN["ca"])
HTTPS = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=TRUST))
NODES = {}


class Heartbeats(BaseHTTPRequestHandler):
    def do_POST(self):
        node = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["node"]
        admitted = self.headers["Authorization"] == "Bearer " + PLAN["node_token"]
        if admitted:
            NODES[node["name"]] = node
        self.send_response(204 if admitted else 401)
        self.end_headers()

    def log_message(self, *_):
        pass


def listen():
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(PLAN["cert"], PLAN["key"])
    server = ThreadingHTTPServer(("127.0.0.1", PLAN["port"]), Heartbeats)
    server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
    threading.Thread(target=server.serve_forever, daemon=True).start()


def step(text):
    print(text, flush=True)
    input()


def patiently(attempt):
    """Returns the first result that is not None."""
    deadline = time.monotonic() + 60
    while (result := attempt()) is None:
        if time.monotonic() > deadline:
            sys.exit(f"gave up waiting; the nodes are {NODES}")
        time.sleep(0.05)
    return result


def call(node, method, path, body=None):
    """Returns the status and the text. Every request is safe to repeat, so it outlasts a restart."""
    url = f"{NODES[node]['url']}/v1/allocations/{path}"
    data = body and json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Authorization": "Bearer " + PLAN["token"]}, method=method)

    def attempt():
        try:
            with HTTPS.open(request, timeout=60) as answer:
                return answer.status, answer.read().decode()
        except urllib.error.HTTPError as refusal:
            return None if refusal.code == 503 else (refusal.code, refusal.read().decode())
        except OSError:
            return None

    return patiently(attempt)


def pick():
    fitting = [
        name
        for name, node in sorted(NODES.copy().items())
        if PLAN["labels"].items() <= node["labels"].items() and node["available"]["gpus"] >= PLAN["gpus"]
    ]
    return fitting[: PLAN["tasks"]] if len(fitting) >= PLAN["tasks"] else None


def reserve(allocation, nodes):
    """On all of them, or on none."""
    for node in nodes:
        status, text = call(node, "PUT", allocation, {"gpu_count": PLAN["gpus"], "lease_seconds": 600})
        if status >= 400:
            for other in nodes:
                call(other, "DELETE", allocation + "?kill=true")
            step(f"rolled back {allocation}: {node} said {json.loads(text)['code']}")
            return False
        step(f"reserved {allocation} on {node}: {status}")
    return True


def place():
    """An id is used once, so each attempt has its own. It is in the journal before any node hears of it."""
    attempt, nodes = json.loads(JOURNAL.read_text()) if JOURNAL.exists() else (0, None)
    while not (nodes and reserve(f"job-{attempt}", nodes)):
        attempt, nodes = attempt + 1, patiently(pick)
        JOURNAL.write_text(json.dumps([attempt, nodes]))
        step("picked " + " ".join(nodes))
    return f"job-{attempt}", nodes


def collect(node, allocation):
    def ended():
        record = json.loads(call(node, "GET", allocation + "?until=released&wait_seconds=10")[1])
        return record if record["state"] == "released" else None

    code = patiently(ended)["exit_code"]
    return {"exit_code": code, "log": call(node, "GET", allocation + "/logs/stdout")[1]}


def main():
    listen()
    patiently(lambda: len(NODES) == PLAN["nodes"] or None)
    step("registered " + " ".join(f"{name}={node['capacity']['gpus']}" for name, node in sorted(NODES.items())))
    allocation, nodes = place()
    for index, node in enumerate(nodes):
        env = {**PLAN["launch"]["env"], "CLUSTER_SPEC": json.dumps({"worker": nodes}), "TASK_INDEX": str(index)}
        status, _ = call(node, "PUT", allocation + "/launch", {**PLAN["launch"], "env": env})
        step(f"launched task {index} on {node}: {status}")
    print(json.dumps([collect(node, allocation) for node in nodes]))


main()
