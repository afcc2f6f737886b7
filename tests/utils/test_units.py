import pytest

from preheat.utils.units import parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 512 << 20), ("4GB", 4 * 10**9), ("4g", 4 << 30), (" 1.5 gib", 3 << 29), ("2Gi", 2 << 30), ("0", 0)],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "-1g", "1,5g", "4 gigs", "1.5", "g", "1e9"])
def test_a_malformed_or_ambiguous_size_is_refused(text):
    with pytest.raises(ValueError, match="not a size"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90", 90), ("0.5s", 0.5), ("1h30m", 5400), ("7 Days", 604800), ("2 min", 120), ("1w", 604800)],
)
def test_durations_are_read_as_people_write_them(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "-1d", "1 month", "1h30", "5us", "1,5h", "inf"])
def test_a_malformed_or_ambiguous_duration_is_refused(text):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(text)
