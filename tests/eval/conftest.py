import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest


@pytest.fixture
def endpoint(monkeypatch):
    """A scripted server. `respond` maps a request's body to a text, a choice, or a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send(200, {}, {"data": [{"id": name, "owned_by": server.owner} for name in server.models]})

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.requests.append(body | {"time": time.monotonic(), "key": self.headers["Authorization"]})
            server.headers, server.path = str(self.headers), self.path
            answer = server.respond(body)
            if not isinstance(answer, tuple):
                choice = answer if isinstance(answer, dict) else {"message": {"content": answer}}
                answer = (200, {}, {"model": server.answers_as, "choices": [choice]})
            self.send(*answer)

        def send(self, status, headers, body):
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    monkeypatch.setattr("openai._base_client.MAX_RETRY_DELAY", 0.001)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.models, server.requests = f"http://127.0.0.1:{server.server_port}/v1", ["only"], []
        server.answers_as, server.owner = None, "another"
        server.respond = lambda body: body["messages"][-1]["content"]
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def output_of(cli, tmp_path):
    """Runs an `eval` command, and gives its report and the lines of one of its files."""

    def output_of(*arguments, out="out", file="replies.jsonl", status=0):
        finished = cli("eval", *arguments, "--out", tmp_path / out)
        assert finished.status == status, finished.err
        lines = (tmp_path / out / file).read_bytes().splitlines() if file else ()
        return json.loads((tmp_path / out / "report.json").read_text()), list(map(json.loads, lines))

    return output_of


@pytest.fixture
def corpus(write):
    return write("corpus.jsonl", [[f"问题{number}", f"回答{number}"] for number in range(6)])
