"""A real chat model as the judge, and an eval that is killed."""

import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from server import Says

import unmix

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def served(real_model):
    real_model(SMOL)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"serve {SMOL} --host 127.0.0.1 --port {port} --device cpu --dtype float32"
    with subprocess.Popen(
        [Path(sys.executable).with_name("transformers"), *flags.split()]
    ) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def test_a_real_server_and_the_same_model_in_process_reply_alike(served, folder, pairs_file):
    options = {"pairs": pairs_file, "questions": 1, "one_order": True, "reply_tokens": 12}
    replies = [
        [verdict.reason for task in found.tasks.values() for verdict in task.verdicts]
        for found in (
            unmix.evaluate(folder, judge=f"openai:{SMOL}", base_url=served, **options),
            unmix.evaluate(folder, judge=f"hf:{SMOL}", device="cpu", **options),
        )
    ]
    assert replies[0] == replies[1] and len(replies[0]) == 3 and all(replies[0])


@pytest.mark.parametrize("judge", ["openai:m", "anthropic:claude-haiku-5-5"])
def test_a_killed_eval_repeats_only_the_requests_in_flight(server, folder, pairs_file, judge):
    server.script = lambda _: Says(wait=0.05)
    needed = unmix.evaluate(folder, judge=judge, pairs=pairs_file, questions=40, dry_run=True)
    command = [sys.executable, "-m", "unmix", "eval", folder, "--pairs", pairs_file]
    command += f"--judge {judge} --questions 40 --concurrency 8".split()
    process = subprocess.Popen(command)
    while len(server.asked) < needed.requests / 2 and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -9 and len(server.asked) < needed.requests
    subprocess.run(command, check=True)
    asked = Counter(server.asked)
    assert len(asked) == needed.requests and asked.total() - len(asked) <= 8
