"""The hand-over between the web server and the engine, in one process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from fastapi.testclient import TestClient

from pangu_dialogue.model.chat.ranking import Consensus
from pangu_dialogue.serve.access import AccessRules
from pangu_dialogue.serve.api.app import create_app
from pangu_dialogue.serve.api.service import Service

HELLO = {"messages": [{"role": "user", "content": "你好"}], "max_tokens": 4, "preset": "sampling", "candidates": 3}


def post(service, body):
    """This thread is the engine's, as in a real server."""
    client = TestClient(create_app(service, AccessRules()), base_url="http://localhost")
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(client.post, "/v1/chat/completions", json=body)
        while not response.done():
            service.step_engine(0.01)
    return response.result()


def test_candidates_are_scored_off_the_engines_thread(chatbot):
    threads = []

    class Watched(Consensus):
        def score(self, *arguments):
            threads.append(threading.current_thread())
            return super().score(*arguments)

    assert post(Service(replace(chatbot, scorers=[Watched()]), max_queue=8), HELLO | {"seed": 0}).status_code == 200
    assert threads and threading.current_thread() not in threads


def test_failing_scorer_ends_its_request_and_the_server_goes_on(chatbot):
    class Failing(Consensus):
        def score(self, *arguments):
            raise RuntimeError("the scorer is broken")

    service = Service(replace(chatbot, scorers=[Failing()]), max_queue=8)
    failed = post(service, HELLO | {"seed": 0, "n": 2})
    assert (failed.status_code, failed.json()["error"]["type"]) == (500, "server_error")
    assert post(service, HELLO | {"candidates": 1}).status_code == 200
