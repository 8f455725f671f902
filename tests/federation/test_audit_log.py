import pytest

from surlon_client.audit import AuditLog


@pytest.fixture
def audit(tmp_path):
    log = AuditLog(tmp_path / "audit.jsonl")
    for number in range(4):
        log.append("event", number=number)
    return log


def keep_lines(audit, count):
    audit.path.write_bytes(b"".join(audit.path.read_bytes().splitlines(keepends=True)[:count]))


@pytest.mark.parametrize("kept", [3, 1, 0, None], ids=["last line", "most", "all", "the file"])
def test_lost_last_lines_show_and_later_lines_do_not_hide_that(audit, kept):
    assert audit.verify().broken_at is None
    audit.path.unlink() if kept is None else keep_lines(audit, kept)
    for _ in range(6):
        assert audit.verify().broken_at == (kept or 0) + 1
        audit.append("event", number=3)


def test_a_changed_last_line_shows(audit):
    audit.path.write_text(audit.path.read_text().replace('"number": 3', '"number": 7'))
    assert audit.verify().broken_at == 5


def test_lost_lines_show_even_if_the_anchor_went_with_them(audit):
    keep_lines(audit, 2)
    audit.anchor.unlink()
    assert audit.has_lost_its_end()
    audit.append("event")
    assert audit.verify().broken_at == 3


def test_a_crash_between_a_line_and_its_anchor_is_no_alarm(audit):
    earlier = audit.anchor.read_bytes()
    audit.append("event")
    audit.anchor.write_bytes(earlier)
    assert audit.verify().broken_at is None
    audit.append("event")
    assert audit.verify().broken_at is None
    keep_lines(audit, 5)
    assert audit.verify().broken_at == 6


def test_a_line_cut_at_any_byte_before_it_was_anchored_is_no_alarm(audit):
    before, anchor = audit.path.read_bytes(), audit.anchor.read_bytes()
    audit.append("event")
    after = audit.path.read_bytes()
    for size in range(len(before), len(after)):
        audit.path.write_bytes(after[:size])
        audit.anchor.write_bytes(anchor)
        assert audit.verify().broken_at is None
        audit.append("event")
        assert audit.verify().broken_at is None
