"""Third-party clients and proxies."""

import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import skerry
from launch import Server
from support import ROOT, assert_same, find_free_port, find_program, make_words, wait_until


def test_grpcurl_through_reflection(server):
    def call_method(method, request):
        command = [find_program("grpcurl"), "-plaintext", "-d", json.dumps(request), server.address]
        return json.loads(subprocess.check_output([*command, f"skerry.v1.Explainer/{method}"]))

    assert call_method("Info", {})["model"] == "openai-community/gpt2"
    assert call_method("Predict", {"text": "Salt and", "targets": ["pepper"]})["targets"][0]["text"] == " pepper"
    assert call_method("Explain", {"text": "Salt and", "target": "pepper"})["pairs"][0]["features"] == [0, 1]


def test_a_node_client(server, tmp_path):
    directory = shutil.copytree(ROOT / "tests/node", tmp_path / "node")
    subprocess.run(
        [find_program("npm"), "install", "--silent", "--no-audit", "--ignore-scripts"], cwd=directory, check=True
    )
    command = [find_program("node"), "client.js", ROOT / "proto/skerry/v1/explainer.proto", server.address]
    response = json.loads(subprocess.check_output(command, cwd=directory))
    assert response == {"slices": ["love", "big cats"], "topK": 0, "pairs": [], "masks": 6}


def test_stopping_a_replica_behind_haproxy_fails_no_call(tiny_directory, tiny):
    haproxy, address = find_program("haproxy"), f"127.0.0.1:{find_free_port()}"
    flags = ("--model", tiny_directory, "--threads", 1)
    expected, stop = tiny.explain(make_words(10)), threading.Event()

    def send_requests():
        with skerry.connect(address) as remote:
            while not stop.is_set():
                assert_same(remote.explain(make_words(10), timeout=60), expected)

    def is_ready():
        try:
            return skerry.connect(address).info()
        except skerry.Unavailable:
            return False

    with Server(*flags) as first, Server(*flags) as second:
        env = {"SKERRY_LISTEN": address, "SKERRY_REPLICA_1": first.address, "SKERRY_REPLICA_2": second.address}
        command = [haproxy, "-db", "-f", ROOT / "deploy/haproxy.cfg"]
        with subprocess.Popen(command, env=os.environ | env) as proxy, ThreadPoolExecutor(6) as pool:
            try:
                wait_until(is_ready, 30)
                clients = [pool.submit(send_requests) for _ in range(6)]
                wait_until(lambda: min(len(first.events("request")), len(second.events("request"))) > 20, 30)
                first.process.terminate()
                assert first.wait_for_exit() == 0
                served_count = len(second.events("request"))
                wait_until(lambda: len(second.events("request")) > served_count + 20, 30)
                stop.set()
                for client in clients:
                    client.result()
            finally:
                stop.set()
                proxy.terminate()
