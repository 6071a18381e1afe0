"""Parsing of a language model's reply into a verdict. An ambiguous reply gives none."""

import json
import re

VERDICT_SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "string", "enum": ["yes", "no"]}},
    "required": ["answer"],
    "additionalProperties": False,
}

_VERDICTS = {"yes": True, "true": True, "no": False, "false": False}
_MARKUP_PATTERN = re.compile(r"```(?:json)?|[*`#]")
# The word must be a clause of its own: "No, it is unrelated" matches, but "No doubt", "No. 5" and "No?" do not.
_LEADING_WORD_PATTERN = re.compile(
    r"""[\s"'_]*(?:answer\s*:[\s"'_]*)?(yes|no|true|false)["'_]*(?=[ \t]*(?:$|[\r\n,;!—。]|-\s|\.(?![ \t]*\d)))"""
)
_RETRACTION = r"but|however|although|wait|actually|maybe|perhaps|sorry|unsure|unable|cannot|can['’]t|won['’]t"
_CONFLICT_PATTERNS = {
    True: re.compile(rf"\b(?:no|false|not|\w+n['’]t|irrelevant|unrelated|incorrect|{_RETRACTION})\b"),
    False: re.compile(rf"\b(?:yes|true|(?:it|document) (?:answers|does(?! not)|is relevant)|{_RETRACTION})\b"),
}


def parse_reply(reply: str) -> bool | None:
    """Return the verdict in `reply`, or None.

    The reply is a JSON object that follows `VERDICT_SCHEMA`, or text that begins with the verdict and does not go on to
    qualify or contradict it.
    """
    text = _MARKUP_PATTERN.sub("", reply).lower().strip()
    if text.startswith("{"):
        try:
            fields, end = json.JSONDecoder(object_pairs_hook=list).raw_decode(text)
        except (ValueError, RecursionError):
            return None
        answers = [str(value).lower().strip() for name, value in fields if name == "answer"]
        verdict = _VERDICTS.get(answers[0]) if len(answers) == 1 else None
    elif match := _LEADING_WORD_PATTERN.match(text):
        verdict, end = _VERDICTS[match[1]], match.end()
    else:
        return None
    return None if verdict is None or _CONFLICT_PATTERNS[verdict].search(text, end) else verdict
