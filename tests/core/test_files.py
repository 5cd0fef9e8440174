import pytest

from tokenloom import InputError
from tokenloom.core.errors import DamagedError
from tokenloom.storage.atomic import atomic_write, write_text
from tokenloom.storage.integrity import checksums, verify_checksums
from tokenloom.storage.records import read_record, write_record


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_text(tmp_path / "a", "old")
    with pytest.raises(OSError, match="full"), atomic_write(tmp_path / "a") as partial:
        partial.write_text("ne")
        raise OSError("full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_no_flipped_bit_changes_a_record_unnoticed(tmp_path):
    path = tmp_path / "record.json"
    write_record(path, "thing", 1, {"step": 40, "name": "x"})
    raw = path.read_bytes()
    for offset in range(len(raw)):
        path.write_bytes(raw[:offset] + bytes([raw[offset] ^ 1]) + raw[offset + 1 :])
        with pytest.raises(DamagedError):
            read_record(path, "thing", 1)


def test_a_newer_version_is_refused_and_is_not_called_damage(tmp_path):
    write_record(tmp_path / "r", "thing", 2, {})
    with pytest.raises(InputError, match="Upgrade tokenloom") as refusal:
        read_record(tmp_path / "r", "thing", 1)
    assert not isinstance(refusal.value, DamagedError)


def test_a_record_cannot_name_a_file_outside_its_folder(tmp_path):
    (tmp_path / "inner").mkdir()
    (tmp_path / "outer").write_text("x")
    with pytest.raises(DamagedError):
        verify_checksums(tmp_path / "inner", {"../outer": checksums(tmp_path)["outer"]})
