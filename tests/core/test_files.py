import pytest

from tokenloom import InputError
from tokenloom.core import files
from tokenloom.core.errors import DamagedError


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    files.write_text(tmp_path / "a", "old")
    with pytest.raises(OSError, match="full"), files.staged(tmp_path / "a") as partial:
        partial.write_text("ne")
        raise OSError("full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_no_flipped_bit_changes_a_record_unnoticed(tmp_path):
    path = tmp_path / "record.json"
    files.write_record(path, "thing", 1, {"step": 40, "name": "x"})
    raw = path.read_bytes()
    for offset in range(len(raw)):
        path.write_bytes(raw[:offset] + bytes([raw[offset] ^ 1]) + raw[offset + 1 :])
        with pytest.raises(DamagedError):
            files.read_record(path, "thing", 1)


def test_a_newer_version_is_refused_and_is_not_called_damage(tmp_path):
    files.write_record(tmp_path / "r", "thing", 2, {})
    with pytest.raises(InputError, match="Upgrade tokenloom") as refusal:
        files.read_record(tmp_path / "r", "thing", 1)
    assert not isinstance(refusal.value, DamagedError)


def test_a_record_cannot_name_a_file_outside_its_folder(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "outer").write_text("x")
    with pytest.raises(DamagedError):
        files.verify(tmp_path / "inner", {"../outer": files.checksums(tmp_path)["outer"]})
