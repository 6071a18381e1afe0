"""Splitting of a text in any script into the terms of a lexical index."""

import re
import unicodedata
from functools import cache
from operator import add

# Scripts without spaces between words, and Hangul, whose words end in particles.
_UNSEGMENTED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u1950-\u19df\u1a20-\u1aaf"  # Thai, Lao, Myanmar, Khmer, Tai
    "\u1b00-\u1b7f\ua980-\ua9ff\uaa60-\uaadf\ua000-\ua48f"  # Balinese, Javanese, more Myanmar and Tai, Yi
    "\u3005-\u3007\u3040-\u312f\u31f0-\u31ff\uac00-\ud7af"  # kana, Bopomofo, Hangul
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
)
_ASCII_WORD = re.compile(r"\w+")


@cache
def _compile_patterns() -> tuple[re.Pattern[str], re.Pattern[str]]:
    r"""Return the patterns of a word or an unsegmented run, and of one character of a run.

    Both include combining marks, such as the vowel signs of Hindi and Thai, which `\w` does not match.
    """
    characters = map(chr, range(0x10000))
    marks = "".join(character for character in characters if unicodedata.category(character)[0] == "M")
    letter, character = rf"[^\W{_UNSEGMENTED}]", rf"(?=\w)[{_UNSEGMENTED}][{marks}]*"
    return re.compile(rf"((?:{letter}+[{marks}]*)+)|((?:{character})+)"), re.compile(character)


def split_terms(text: str) -> list[str]:
    """Return the lowercased words of `text`. A script without spaces gives its characters and their bigrams."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    (term_pattern, character_pattern), terms = _compile_patterns(), []
    for word, run in term_pattern.findall(unicodedata.normalize("NFKC", text).lower()):
        if word:
            terms.append(word)
        else:
            characters = character_pattern.findall(run)
            terms += [*characters, *map(add, characters, characters[1:])]
    return terms
