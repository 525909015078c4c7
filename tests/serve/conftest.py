import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import httpx
import pytest


@dataclass
class Server:
    url: str
    process: subprocess.Popen
    said: str

    def metric(self, name):
        found = re.search(rf"^pangu_{re.escape(name)} (\S+)$", httpx.get(f"{self.url}/metrics").text, re.M)
        return found and float(found[1])


@pytest.fixture(scope="session")
def start_server():
    @contextmanager
    def start_server(*arguments, program=("-m", "pangu_dialogue")):
        command, said = [sys.executable, *program, *arguments, "--port", "0"], ""
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                while not (address := re.search(r"http://[\d.:]+", said)):
                    line = process.stderr.readline()
                    assert line, said
                    said += line
                yield Server(address[0], process, said)
            finally:
                process.kill()

    return start_server


@pytest.fixture(scope="session")
def server(start_server, model_folder):
    with start_server("serve", model_folder) as server:
        yield server


# A real server whose steps take long enough to be interrupted, and fail once a file exists.
SLOW_SERVER = """
import os, sys, time
from pangu_dialogue.cli import main
from pangu_dialogue.model.engine.runner import PagedRunner
run, fault = PagedRunner.__call__, sys.argv.pop(1)
def slowly(runner, spans):
    time.sleep(0.03)
    if os.path.exists(fault):
        raise RuntimeError("the device is lost")
    return run(runner, spans)
PagedRunner.__call__ = slowly
main()
"""


@pytest.fixture(scope="session")
def start_slow_server(start_server, model_folder):
    return lambda fault, *options: start_server("serve", model_folder, *options, program=("-c", SLOW_SERVER, fault))


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("there is no Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def open_page(browser):
    """No page may raise an error, break its content policy or ask another site for anything."""
    contexts, problems = [], []

    def open_page(url, **options):
        contexts.append(browser.new_context(**{"locale": "en-US", **options}))
        page = contexts[-1].new_page()
        page.set_default_timeout(20_000)
        page.on("pageerror", problems.append)
        page.on("console", lambda message: "Content Security" in message.text and problems.append(message.text))
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert not problems
