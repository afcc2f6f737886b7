"""Tells a text that was edited from an unrelated one that only starts alike."""

_LONG_START_CHARACTERS = 100
_MOST = 0.7  # of a text's length
_SAMPLE_CHARACTERS = 24
_SAMPLE_STRIDE = 8
_SEARCHED_CHARACTERS = 1000
_MIN_ENDING_CHARACTERS = 8


def is_edit(text: str, shared: int, other_rest: str) -> bool:
    """Says whether a text is a changed form of another, with which it shares its first `shared` characters.

    `other_rest` is how the other text goes on. The two are related if their common start is long, or is most of the
    text, or if they agree again after their difference. "You are a poet" and "You are a lawyer" do none of these.
    """
    if shared >= min(_LONG_START_CHARACTERS, _MOST * len(text)):
        return True
    rest = text[shared : shared + _SEARCHED_CHARACTERS]
    other_rest = other_rest[:_SEARCHED_CHARACTERS]
    sample_starts = range(0, len(rest) - _SAMPLE_CHARACTERS + 1, _SAMPLE_STRIDE)
    if any(rest[start : start + _SAMPLE_CHARACTERS] in other_rest for start in sample_starts):
        return True
    after_changed_word = rest.split(maxsplit=1)[1:]
    return any(len(ending) >= _MIN_ENDING_CHARACTERS and ending in other_rest for ending in after_changed_word)
