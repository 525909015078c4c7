import errno
import json
import shutil
from pathlib import Path

import pytest

from pangu_dialogue.errors import OutputError, PanguDialogueError
from pangu_dialogue.folders import CHECKSUMS, FolderKind

NOTES = FolderKind("notebook", "notebook.json")


def save(folder, text, source="a.txt", failure=None, overwrite=False):
    with NOTES.create(folder, [folder.parent / source], overwrite=overwrite) as staging:
        (staging / "pages").mkdir()
        (staging / "pages/1.txt").write_text(text)
        if failure:
            raise failure
        NOTES.write_manifest(staging, {})


@pytest.fixture
def out(tmp_path):
    save(tmp_path / "project/out", "first")
    return tmp_path / "project/out"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_earlier_output_is_replaced_only_by_a_complete_one(out):
    save(out, "second")
    with pytest.raises(KeyboardInterrupt):
        save(out, "third", failure=KeyboardInterrupt)
    assert (out / "pages/1.txt").read_text() == "second"
    assert [path.name for path in out.parent.iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("change", "source", "cause"),
    [
        (lambda out: None, "b.txt", "came from other inputs"),
        (lambda out: (out / "pages/2.txt").write_text("mine"), "a.txt", "pages/2.txt was added"),
        (lambda out: (out / "pages/1.txt").write_text("First"), "a.txt", "pages/1.txt was edited"),
        (lambda out: (out / "pages/1.txt").unlink(), "a.txt", "pages/1.txt was removed"),
        (lambda out: (out / "link").symlink_to("nowhere"), "a.txt", "link was added"),
        (lambda out: (out / CHECKSUMS.manifest).unlink(), "a.txt", "does not record what it came from"),
    ],
)
def test_another_or_a_changed_output_needs_overwrite(out, change, source, cause):
    change(out)
    before = contents(out)
    with pytest.raises(OutputError, match=f"{cause}.*--overwrite"):
        save(out, "second", source)
    assert contents(out) == before
    save(out, "second", source, overwrite=True)
    assert (out / "pages/1.txt").read_text() == "second"


def test_file_added_while_the_work_runs_is_kept(out):
    with pytest.raises(OutputError, match=r"late\.txt was added"), NOTES.create(out, [out.parent / "a.txt"]):
        (out / "late.txt").write_text("mine")
    assert (out / "late.txt").exists()


def test_same_command_works_from_another_directory_and_after_the_project_has_moved(out, tmp_path, monkeypatch):
    (out / ".DS_Store").touch()
    monkeypatch.chdir(shutil.move(out.parent, tmp_path / "moved"))
    save(Path("out"), "second")
    assert Path("out/pages/1.txt").read_text() == "second"


def test_not_even_overwrite_replaces_a_folder_of_another_kind_or_a_read_only_one(out, write):
    with pytest.raises(OutputError, match=r"thesis\.docx"):
        save(write("documents/thesis.docx", "years of work").parent, "second", overwrite=True)
    out.chmod(0o555)
    with pytest.raises(OutputError, match="read-only"):
        save(out, "second", overwrite=True)


def test_not_even_overwrite_deletes_an_input_that_lies_in_the_folder(out):
    with pytest.raises(OutputError, match="would replace the input"):
        save(out, "second", "out/pages/1.txt", overwrite=True)


def test_full_disk_names_the_folder(out):
    with pytest.raises(OutputError, match=f"{out}: there is no room"):
        save(out, "second", failure=OSError(errno.ENOSPC, "No space left on device"))


def test_second_writer_is_refused(tmp_path):
    with NOTES.create(tmp_path / "out"), pytest.raises(OutputError, match="another process"):
        save(tmp_path / "out", "second")


@pytest.mark.parametrize(("version", "steps"), [(1, "ab"), (2, "b"), (3, "")])
def test_manifest_goes_through_the_migrations_after_its_version(write, version, steps):
    kind = FolderKind(
        "notebook", "notebook.json", [lambda old, step=step: old | {"steps": old["steps"] + step} for step in "ab"]
    )
    folder = write("notebook.json", json.dumps({"format": "notebook", "format_version": version, "steps": ""})).parent
    assert kind.read_manifest(folder) == {"format": "notebook", "format_version": 3, "steps": steps}
    if version > 1:
        with pytest.raises(PanguDialogueError, match="Upgrade"):
            NOTES.read_manifest(folder)


def test_tokenizer_of_other_data_is_not_replaced(cli, write, tmp_path):
    first, second = (write(f"{name}.jsonl", [[name * 3, "好的"]]) for name in "甲乙")
    command = ("tokenizer", "--out", tmp_path / "out", "--vocab-size", 512)
    assert [cli(*command, first).status for _ in range(2)] == [0, 0]
    cli(*command, second).fails_with("other inputs", "--overwrite")
    assert cli(*command, second, "--overwrite").status == 0
