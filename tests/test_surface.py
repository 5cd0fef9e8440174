"""A program that works with one release works with every later one."""

from surface import RECORD, surface


def test_nothing_public_goes_or_changes_and_all_that_is_new_is_recorded():
    promised, present = set(RECORD.read_text().splitlines()), set(surface())
    assert not sorted(promised - present), "These were public. Bring them back."
    assert not sorted(present - promised), "If these are meant to be public, record them: python tests/surface.py"
