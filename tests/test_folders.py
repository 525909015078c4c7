import pytest

from pangu_dialogue.errors import OutputError
from pangu_dialogue.folders import FolderKind

NOTES = FolderKind("notebook", "notebook.json")


def save(folder, text, fail=False):
    with NOTES.create(folder) as staging:
        (staging / "pages").mkdir()
        (staging / "pages/1.txt").write_text(text)
        if fail:
            raise KeyboardInterrupt
        NOTES.write_manifest(staging, {})


def test_earlier_output_is_replaced_only_by_a_complete_one(tmp_path):
    save(tmp_path / "out", "first")
    save(tmp_path / "out", "second")
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path / "out", "third", fail=True)
    assert (tmp_path / "out/pages/1.txt").read_text() == "second"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize("own_file", ["thesis.docx", "pages/thesis.docx"])
def test_users_own_files_are_never_replaced(tmp_path, own_file):
    save(tmp_path / "out", "first")
    (tmp_path / "out" / own_file).write_text("years of work")
    with pytest.raises(OutputError, match=own_file):
        save(tmp_path / "out", "second")
    assert (tmp_path / "out" / own_file).read_text() == "years of work"


def test_second_writer_is_refused(tmp_path):
    with NOTES.create(tmp_path / "out"), pytest.raises(OutputError, match="another process"):
        save(tmp_path / "out", "second")
