"""Tests the moving of lines that change, and the patterns that are suggested for them."""

import random
from collections import Counter

import pytest

from preheat.api.openai.chat import ChatTranslator
from preheat.api.openai.relay_defer import defer_in_chat_body, defer_in_responses_body
from preheat.api.translator import TranslatorInput
from preheat.text.deferral import MAX_DEFERRED_LINES, LineSplitter, defer_lines
from preheat.text.line_patterns import matching_lines, suggest_patterns
from preheat.text.overlap import common_prefix_length
from preheat.utils.patterns import check_line_pattern
from tests.support.chat import user

RULES = "You are a helper.\n- Be brief.\n- Be kind.\nToday is a good day."


def parse(messages):
    return ChatTranslator(TranslatorInput({"messages": messages}, "", 100)).request.prompts[0]


def system(content):
    return {"role": "system", "content": content}


def texts(conversation):
    return [message.content for message in conversation.messages]


@pytest.mark.parametrize(
    ("text", "kept", "moved"),
    [
        ("Time: 1\nRules", "Rules", "Time: 1"),
        ("Rules\nTime: 1", "Rules", "Time: 1"),
        ("Règles 東京\r\nTime: 1\r\nMore\r\n", "Règles 東京\r\nMore\r\n", "Time: 1"),
        ("Time: 1\n\nRules\nTime: 2\nTime: x\n", "\nRules\nTime: x\n", "Time: 1\nTime: 2"),
        ("Time: 1", "", "Time: 1"),
    ],
)
def test_matching_lines_move_to_the_start_of_the_first_user_message(text, kept, moved):
    messages = [
        system(text),
        {"role": "assistant", "content": "Time: 3"},
        *user("Hello"),
        system("Time: 4"),
        *user("?"),
    ]
    expected = [kept, "Time: 3", f"{moved}\n\nHello", "Time: 4", "?"]
    patterns = [r"^Time: \d+$"]
    assert texts(defer_lines(parse(messages), LineSplitter(patterns))) == expected
    assert texts(parse(defer_in_chat_body({"messages": messages}, LineSplitter(patterns))["messages"])) == expected


def test_no_text_is_lost_and_every_piece_still_knows_its_place():
    generator = random.Random(1)
    lines = ["Time: 1", "é Time: 22", "Rules", "", " ", "東京"]
    for _ in range(200):
        fields = ["\n".join(generator.choices(lines, k=generator.randint(1, 5))) for _ in range(3)]
        parts = [{"type": "text", "text": field, "cache_control": {}} for field in fields[:2]]
        original = parse([system(parts), *user(fields[2])])
        deferred = defer_lines(original, LineSplitter(["Time", "(?s)é.*?東"]))
        assert "Time" not in deferred.messages[0].content
        assert Counter("\n".join(texts(deferred)).split()) == Counter("\n".join(texts(original)).split())
        by_path = dict(
            zip(
                ["messages[0].content[0].text", "messages[0].content[1].text", "messages[1].content"],
                fields,
                strict=True,
            )
        )
        for message in deferred.messages:
            for part in message.text_parts:
                assert by_path[part.source.json_path].startswith(
                    message.content[part.start : part.end], part.source.offset
                )
        if deferred.messages[0].text_parts:
            assert deferred.messages[0].text_parts[-1].source.ttl


@pytest.mark.parametrize(
    ("patterns", "kept", "moved"),
    [
        ([r"(?s)^<notes>.*?^</notes>", "^Time"], "Rules\n\nMore", "Time: 1\n<notes>\nTime: 2\n</notes> é"),
        ([r"(?s)^<notes>.*"], "Rules\n\nTime: 1", "<notes>\nTime: 2\n</notes> é\nMore"),
        ([r"^Time: .*\n"], "Rules\n\n<notes>\n</notes> é\nMore", "Time: 1\nTime: 2"),
        ([r"^\s*Time: 1[^x]*", r"^<notes>[^\n]*"], "Rules\n\nTime: 2\n</notes> é\nMore", "Time: 1\n<notes>"),
    ],
)
def test_a_pattern_matches_across_lines_only_if_it_asks_to(patterns, kept, moved):
    messages = [system("Rules\n\nTime: 1\n<notes>\nTime: 2\n</notes> é\nMore"), *user("Hello")]
    assert texts(defer_lines(parse(messages), LineSplitter(patterns))) == [kept, f"{moved}\n\nHello"]


def test_a_conversation_with_no_user_message_keeps_its_lines():
    conversation = parse([system("Time: 1")])
    assert defer_lines(conversation, LineSplitter(["Time"])) == conversation


def test_lines_beyond_the_limit_stay_and_that_is_known():
    splitter = LineSplitter(["a"])
    deferred = defer_lines(parse([system("a\n" * (MAX_DEFERRED_LINES + 2)), *user("?")]), splitter)
    assert (deferred.messages[0].content, splitter.has_left_lines) == ("a\na\n", True)


def test_a_relayed_response_defers_its_instructions_also_when_it_continues_another():
    body = {"instructions": "Rules\nTime: 1", "input": "Hello"}
    expected = {"instructions": "Rules", "input": user("Time: 1\n\nHello")}
    assert defer_in_responses_body(body, LineSplitter(["Time"])) == expected
    output = {"type": "function_call_output", "output": "Rain"}
    body |= {"input": [output], "previous_response_id": "resp_1"}
    assert defer_in_responses_body(body, LineSplitter(["Time"]))["input"] == [output, *user("Time: 1")]
    assert defer_in_responses_body(body, LineSplitter(["Date"])) == body


@pytest.mark.parametrize("messages", [None, 7, [7], [system(7), *user(7)], [system([7, {"text": 7}]), *user([])]])
def test_a_relayed_body_of_any_shape_is_left_for_the_upstream_to_judge(messages):
    assert defer_in_chat_body({"messages": messages}, LineSplitter(["7"])) == {"messages": messages}


def test_a_pattern_that_would_backtrack_for_ever_ends():
    assert list(matching_lines("a" * 1_000_000 + "!\nab", [check_line_pattern("^(a+)+b$")])) == [(1_000_002, 1_000_004)]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("(a", r"missing \)"),
        ("(?=a)", "no look-around"),
        (r"(a)\1", "no back-reference"),
        (r"^\QTime (UTC): ", "not closed"),
        ("", "every line"),
        (".*", "every line"),
        (r"(\pL{1000})", "too large"),
    ],
)
def test_a_pattern_that_cannot_work_is_refused_with_its_cause(pattern, cause):
    with pytest.raises(ValueError, match=cause):
        check_line_pattern(pattern)


@pytest.mark.parametrize(
    ("first", "second", "much_later"),
    [
        (
            "Current time: 2026-01-05T09:41:07Z",
            "Current time: 2026-01-05T09:41:09Z",
            "Current time: 2027-11-30T23:00:00Z",
        ),
        ("2026-01-05 09:41:07", "2026-01-05 09:42:07", "2027-12-31 10:00:00"),
        ("Today is Mon Jan 5, 09:41.", "Today is Mon Jan 5, 09:57.", "Today is Tue Feb 17, 10:00."),
        ("- Be in /home/a/one (now).", "- Be in /home/a/two (now).", "- Be in /srv/x (now)."),
        ("<now>1767606067</now>", "<now>1767606099</now>", "<now>1867606099</now>"),
        ("3f2a9c1e-77b1", "9b81d0aa-12cd", "00000000-abcd"),
        ("[User's name] Ada", "[User's name] Bo", "[User's name] Cy"),
        ("现在时间是九点", "现在时间是十点", "现在时间是三点"),
    ],
)
@pytest.mark.parametrize("line_break", ["\n", "\r\n"])
def test_a_suggested_pattern_matches_the_line_whatever_its_value_and_no_other(first, second, much_later, line_break):
    def text(line):
        return f"Intro\n{line}\n{RULES}".replace("\n", line_break)

    [pattern] = suggest_patterns(text(second), common_prefix_length(text(first), text(second)))
    for line in (first, second, much_later):
        found = matching_lines(text(line), [check_line_pattern(pattern)])
        assert [text(line)[start:end] for start, end in found] == [line]


def test_every_line_with_the_changed_value_gets_a_pattern():
    text = f"Directory: /home/a/one\n{RULES}\nRoot folder: /home/a/one\nNotes are in /home/a/one/notes."
    assert suggest_patterns(text, text.index("one")) == ("^Directory: ", "^Root folder: ", "^Notes are in ")


def test_a_line_that_is_only_a_path_is_known_by_its_fixed_folders():
    text = "## Rules\nNotes go to /home/.agent/shop/notes/.\n## /home/.agent/shop/notes/INDEX.md\n## End"
    assert suggest_patterns(text, text.index("shop")) == ("^Notes go to ", r"^## /home/\.agent/")


@pytest.mark.parametrize("line", ["09:57" + "," * 100_000, "Now" + " " * 100_000 + "09:57"])
def test_a_pattern_for_a_huge_line_is_short(line):
    [pattern] = suggest_patterns(f"{line}\n{RULES}", line.index("57"))
    assert len(check_line_pattern(pattern)) < 500
