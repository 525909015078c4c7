import gzip
import json
import subprocess
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pangu_dialogue.data_pipeline import fetch
from pangu_dialogue.data_pipeline.readers.inputs import Input

FILES = {"film/train.json": '[["看过吗", "看过"]]', "film/test.json": '[["好看吗", "好看"]]'}


@pytest.fixture
def publisher(write, tmp_path, monkeypatch):
    """A loopback server in the publisher's place. Git itself works out the pinned ids."""
    blob_ids = {
        name: subprocess.check_output(["git", "hash-object", write(f"site/{name}", text)], text=True).strip()
        for name, text in FILES.items()
    }
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(fetch.PUBLISHED, "kdconv", fetch.PublishedCorpus(url, "a test corpus", blob_ids))
        yield url
        server.shutdown()


def test_fetched_folder_is_a_corpus_and_is_not_downloaded_twice(cli, publisher, tmp_path):
    assert cli("data", "fetch", "kdconv", "--out", tmp_path / "out").status == 0
    assert [dialogue.turns for dialogue in Input(tmp_path / "out").for_training()] == [["看过吗", "看过"]]
    (tmp_path / "site/film/train.json").unlink()
    assert cli("data", "fetch", "kdconv", "--out", tmp_path / "out").status == 0
    (tmp_path / "out/film/test.json").write_text("edited")
    cli("data", "fetch", "kdconv", "--out", tmp_path / "out").fails_with("film/test.json was edited", "--overwrite")
    assert cli("data", "fetch", "kdconv", "--out", tmp_path / "out", "--overwrite").status == 0
    assert {name: (tmp_path / "out" / name).read_text() for name in FILES} == FILES


def test_demo_fetches_kdconv_by_name_and_passes_on_a_failed_training(cli, publisher, tmp_path, monkeypatch):
    monkeypatch.setattr("pangu_dialogue.demo.Supervisor.run", lambda *_, **__: 7)
    assert cli("demo", "--data", "kdconv", "--out", tmp_path / "demo").status == 7
    assert [dialogue.turns for dialogue in Input(tmp_path / "demo/corpus").for_evaluation()] == [["好看吗", "好看"]]


def test_demo_deletes_nothing_from_folders_of_an_earlier_release(cli, publisher, tmp_path, monkeypatch):
    monkeypatch.setattr("pangu_dialogue.demo.Supervisor.run", lambda *_, **__: 7)
    demo = ("demo", "--data", "kdconv", "--out", out := tmp_path / "demo")
    cli(*demo)
    for name in ("raw", "corpus"):
        (out / name / ".checksums.json").rename(out / name / ".mine")
    assert cli(*demo).status == 7
    assert {path.parent.name for path in out.glob("*/.mine")} == {"raw", "corpus-earlier"}
    out.chmod(0o555)
    cli(*demo).fails_with("read-only")


def test_altered_file_is_refused_and_nothing_is_left(cli, publisher, write, tmp_path):
    write("site/film/test.json", "[]")
    cli("data", "fetch", "kdconv", "--out", tmp_path / "out").fails_with("film/test.json", "not the pinned")
    assert [path.name for path in tmp_path.iterdir()] == ["site"]


def test_missing_file_and_unknown_corpus_are_explained(cli, publisher, tmp_path):
    cli("data", "fetch", "kdconv", "--out", tmp_path / "out", "--mirror", f"{publisher}/elsewhere").fails_with("404")
    cli("data", "fetch", "lccc", "--out", tmp_path / "out").fails_with("only kdconv, smile")


def test_a_file_for_each_dialogue_is_joined_into_one_corpus(cli, publisher, tmp_path, monkeypatch):
    def publish(*dialogues):
        with zipfile.ZipFile(tmp_path / "site/abc", "w") as archive:
            archive.writestr("smile-abc/config.json", "{}")
            for number, (said, answer) in enumerate(dialogues):
                messages = [{"role": "client", "content": said}, {"role": "counselor", "content": answer, "notes": []}]
                archive.writestr(f"smile-abc/data/{number}.json", json.dumps(messages, indent=2))

    dialogues = [["我很累", "歇一会儿"], ["睡不着", "多久了"]]
    line = '{{"messages": [{{"role": "user", "content": "{}"}}, {{"role": "assistant", "content": "{}"}}]}}\n'
    blob_id = fetch.git_blob_id("".join(line.format(*each) for each in dialogues).encode())
    monkeypatch.setitem(fetch.PUBLISHED, "smile", fetch.PublishedCorpus(publisher, "", {"all.jsonl": blob_id}, "abc"))
    command = ("data", "fetch", "smile", "--out", tmp_path / "out")
    (tmp_path / "site/abc").write_text("<html>")
    cli(*command).fails_with("not the publisher's archive")
    publish(dialogues[0])
    cli(*command).fails_with("not the pinned")
    publish(*reversed(dialogues))
    assert cli(*command).status == 0
    assert [dialogue.turns for dialogue in Input(tmp_path / "out").for_training()] == dialogues


def test_pinned_ids_are_those_of_the_real_files(shared):
    for name in ("film/dev.json", "music/dev.json", "travel/dev.json", "travel/kb_travel.json"):
        content = (shared / "corpora/kdconv" / name).read_bytes()
        assert fetch.git_blob_id(content) == fetch.PUBLISHED["kdconv"].blob_ids[name]
    for corpus in ("crosswoz", "xpersona"):
        real = {path.name: fetch.git_blob_id(path.read_bytes()) for path in (shared / "corpora" / corpus).iterdir()}
        assert real == fetch.PUBLISHED[corpus].blob_ids
    lines = (
        line for path in shared.glob("corpora/smile/*.gz") for line in gzip.decompress(path.read_bytes()).splitlines()
    )
    joined = fetch.as_lines(json.loads(line)["messages"] for line in lines)
    assert {"smile.jsonl": fetch.git_blob_id(joined)} == fetch.PUBLISHED["smile"].blob_ids
