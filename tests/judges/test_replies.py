"""Replies of language models, and the verdicts that they give."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from st_hardneg.judges.replies import parse_reply

REPLIES = {
    True: [
        '{"answer": "yes"}',
        '```json\n{\n  "answer": "Yes"\n}\n```',
        '{"reason": "No other topic.", "answer": true}',
        "Yes\n\nOriginal question: how do I pay?",
        "Yes, the document answers the query.",
        "**Answer:** true",
        '"yes"',
    ],
    False: [
        '{"answer":"no"}',
        "**NO**, since",
        "No.",
        "No, the document does not answer it.",
        "false",
        "No - unrelated",
    ],
    None: [
        "",
        "No doubt: yes.",
        "No doubt it does.",
        "No idea",
        "No. 5 covers it",
        "No-brainer",
        "Not",
        "Nothing to say",
        "No?",
        "yes or no",
        "Yes/No",
        "Yes and no.",
        "Yes\nNo",
        "No, wait: yes.",
        "No, I cannot help with that.",
        "No, it does answer the query.",
        "Yes, I understand. The document is not relevant.",
        "Yesterday",
        "True or false: it answers",
        '{"answer": "maybe"}',
        '{"answer": "no',
        '{"irrelevant": true}',
        '{"answer": "yes", "answer": "no"}',
        '{"answer": "yes"} or {"answer": "no"}',
    ],
}


@pytest.mark.parametrize("verdict", REPLIES)
def test_reply_gives_its_verdict_or_none(verdict):
    assert [reply for reply in REPLIES[verdict] if parse_reply(reply) is not verdict] == []


@given(st.permutations(["Yes", "No"]), st.text(".,:;!?-\n abc", max_size=12))
def test_reply_with_both_words_gives_no_verdict(words, separator):
    assert parse_reply(f"{words[0]}{separator} {words[1]}") is None
