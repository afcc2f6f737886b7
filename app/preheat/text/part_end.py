"""This module finds where a tool's definition or a call ends in a prompt, in whichever syntax the template has."""

import json
import re
import string
from collections.abc import Iterator, Mapping

from preheat.text.scanner import Scanner, discard, finish

_NAME_IN_JSON = re.compile(r'"\s*[,}]')
_LOWER_CASE = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)  # unlike `lower`, it keeps lengths
_PLAIN_WORDS = re.compile(r"[\w ]*\w")
_WORD_CHARACTERS = 32  # a key or a value is recognized by words among this many of its last characters
_MAX_TEXTS = 256  # this many of the last keys and values are looked for, which bounds the time
_MARKUP_CHARACTERS = 200  # a template may write this many around each key or value
# These close a value or a part: quotation marks, brackets, closing tags, and the aliases of special tokens.
_CLOSER = r"""["'`)\]}]|\\.|</[^<>]{0,64}>|<[^<>\s]{0,64}\|>|\x02\w+\x03"""
_CLOSERS = re.compile(rf"(?:\s*(?:{_CLOSER})|[^\w\s<\[]){{0,64}}")


def end_of_part(prompt: str, name_end: int, limit: int, data: object) -> int:
    """Returns the end of the tool or the call whose name ends at `name_end`, and which is followed by this JSON data.

    The result is exact for a JSON object that holds the name. In any other syntax, it is after the data's last word
    and the marks that close it, and not after `limit`.
    """
    if _NAME_IN_JSON.match(prompt, name_end):
        return _end_of_json(prompt, name_end)
    texts = list(_texts(data))
    reach = min(limit, name_end + sum(2 * len(text) + _MARKUP_CHARACTERS for text in texts))
    written = prompt[name_end:reach].translate(_LOWER_CASE)  # templates write `True` and `STRING`
    words = (_PLAIN_WORDS.findall(text[-_WORD_CHARACTERS:].translate(_LOWER_CASE)) for text in texts[-_MAX_TEXTS:])
    # Templates sort keys and leave some out, so each word is looked for by itself, as often as the data has it.
    all_text = "\n".join(texts).translate(_LOWER_CASE)
    last_words = {found[-1] for found in words if found}
    end = name_end + max((_end_of_word(written, word, all_text.count(word)) for word in last_words), default=0)
    closers = _CLOSERS.match(prompt, end, max(limit, end))
    assert closers is not None
    return closers.end()


def _end_of_word(text: str, word: str, count: int) -> int:
    """Returns the end of a word's occurrence of this number, or of its last one if there are fewer, or else 0."""
    *before, after = text.split(word, count)
    return len(text) - len(after) if before else 0


def _texts(value: object) -> Iterator[str]:
    """Yields a JSON value's keys and scalars, in their order."""
    if isinstance(value, Mapping):
        for key, member in value.items():
            yield key
            yield from _texts(member)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield value if isinstance(value, str) else json.dumps(value)


def _end_of_json(prompt: str, name_end: int) -> int:
    """Returns the end of the JSON object that holds a name, and of any that wraps it, as `{"function": {...}}` does."""
    scanner = Scanner(prompt, is_complete=True)
    scanner.position = name_end + 1
    finish(scanner.read_json(discard, depth=1))
    finish(scanner.accept("}"))
    return scanner.position
