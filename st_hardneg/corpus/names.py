"""Conventions for column names. Letter case, spaces and hyphens are ignored, and `a.b` is matched as `b`."""

import re
from collections.abc import Callable, Iterable

LABEL_COLUMNS = ("label", "labels", "score", "scores")  # the label columns of sentence-transformers
DATASET_NAME_COLUMN = "dataset_name"  # sentence-transformers adds it to the rows of a DatasetDict
GRADE_COLUMN = "relevance_grade"  # each positive's graded label, which the reader keeps for the evaluator

# In order of priority: beside a `context`, an `answer` is the short answer within it.
ANCHOR_COLUMNS = ("anchor", "query", "query_text", "question")
EXPLICIT_POSITIVE_COLUMNS = ("positive", "positives", "pos", "positive_passages", "positive_ctxs")
POSITIVE_COLUMNS = (*EXPLICIT_POSITIVE_COLUMNS, "context", "passage", "answer", "document")
LABEL_WORDS = dict.fromkeys(["true", "yes", "y", "relevant", "positive", "pos"], 1.0) | dict.fromkeys(
    ["false", "no", "n", "irrelevant", "not_relevant", "non_relevant", "negative", "hard_negative", "neg"], 0.0
)

_PASSAGE = "(context|ctx|passage|chunk|paragraph|evidence)s?(_text|_content)?"
_DOCUMENT = "(doc|document|text|content|body)s?"
_RELEVANT = "(pos|positives?|gold|golden|relevant|reference|ground_truth|supporting|expected)"
_QUERY = "(query|queries|questions?)"
# The reader's conventions extend those above, again in order of priority.
_ANCHOR_PATTERNS = (*ANCHOR_COLUMNS, f"user_input|anchors|(?!neg)(.*_)?{_QUERY}(_text)?")
_POSITIVE_PATTERNS = (
    *EXPLICIT_POSITIVE_COLUMNS,
    f"{_RELEVANT}_({_PASSAGE}|{_DOCUMENT})",
    *("context", "passage", f"(.*_)?{_PASSAGE}|documents|docs", "answer", "document"),
    f"((page|doc|document)_)?{_DOCUMENT}",
)


def normalize_name(name: str) -> str:
    """Return `name` in snake case, so that 'Query ID', 'query-id' and 'query_id' compare equal."""
    return re.sub(r"[\s\-]+", "_", name.strip().lower())


def _compile_matcher(pattern: str) -> Callable[[str], bool]:
    """Return a predicate for the column names whose last dotted component matches `pattern` entirely."""
    return lambda name: bool(re.fullmatch(rf"(.*\.)?({pattern})", normalize_name(name)))


is_id = _compile_matcher(
    r"(.*_)?(q|p|doc|document|query|corpus|passage|chunk)?(ids?|idx|index|uuid)|docno|__.*__|unnamed:_\d+"
)
is_row_id = _compile_matcher(r"_?id|idx|index|uuid|__.*__|unnamed:_\d+")
is_query_id = _compile_matcher(r"(.*_)?(q|query|question|anchor|topic)_?(ids?|idx)|topic")
is_positive_ids = _compile_matcher(rf"{_RELEVANT}_(.*_)?(doc|p)?ids?")
is_grade_map = _compile_matcher(rf"qrels?|{_RELEVANT}_(.*_)?(docs|documents|passages|chunks|ids)")
is_positive_index = _compile_matcher(rf"({_RELEVANT}|correct|answer|label)_(.*_)?(idx|idxs|index|indices)")
is_positional = _compile_matcher(r"column_\d+")  # the names that a table without a header gets
_is_corpus_text = _compile_matcher(r"(.*_)?(chunk|(text|content|body)s?)")
is_text_field = _compile_matcher(rf"(.*_)?({_PASSAGE}|{_DOCUMENT})")
is_candidate_list = _compile_matcher(r"(.*_)?(candidates?|hits|results|choices|options)|retriev(ed|al)_.*")
is_answer = _compile_matcher("answer")
_is_title = _compile_matcher(r"(.*_)?title")
is_prompt = _compile_matcher(r"(.*_)?(prompt|instruction)")
is_score = _compile_matcher(r"(.*_)?scores?")
_is_label = _compile_matcher(r"(?!page_)(.*_)?labels?|scores?|relevance|(is_)?relevant|is_duplicate|is_positive")
is_judgment = _compile_matcher(
    r"(.*_)?(rel|relevance|relevancy|grades?|ratings?|judge?ments?|click(s|ed)?|votes?|similarity|score)(_count)?"
)
is_measure = _compile_matcher(  # numbers that describe a text or its location
    r"(.*_)?(pages?|page_label|chunks?|start|end|offset|line|len|length|size|tokens|words|no|nr|num|number|version"
    r"|year|month|day)|(start|end|token|word|char)_.*"
)
is_metadata = _compile_matcher(
    r"(.*_)?(url|uri|path|file(name)?|lang(uage)?|split|subset|tags?|author|date|meta(data)?)"
)
_is_annotation = _compile_matcher(
    r"(.*_)?(source|title|topic|category|intent|domain|group|type|notes?|comments?|prompt|instruction"
    r"|name|section|heading|header|chapter)"
)
_is_header_word = _compile_matcher(
    r"_?id|qid|(query|doc|corpus)_?id|label|(text|sentence|question)_?[12ab]?|body|contents?|premise|hypothesis|title"
    r"|response|key|user_input|" + "|".join((*ANCHOR_COLUMNS, *POSITIVE_COLUMNS))
)
_NEGATIVE = re.compile(
    r"(^|[_.]|hard|soft)neg(s|atives?)?(?![a-z])|negative|contradict|distractor|irrelevant|wrong|rejected"
)


def is_negative(name: str) -> bool:
    """Return whether `name` refers to negatives. This includes `negative_ids` and `neg_scores`."""
    return bool(_NEGATIVE.search(normalize_name(name)))


def is_label(name: str) -> bool:
    return _is_label(name) and not is_negative(name)


def may_be_metadata(name: str) -> bool:
    """Return whether `name`, like `title` or `source`, is training text in some datasets and metadata in others."""
    return is_metadata(name) or _is_annotation(name)


def is_corpus_pair(anchor: str, positive: str, unnamed: list[str]) -> bool:
    """Return whether the order of the `unnamed` columns paired a text with its metadata, as it would in a corpus."""
    if anchor not in unnamed:  # a query may be paired with a title, if there is no other text
        return may_be_metadata(positive) and not (_is_title(positive) and len(unnamed) == 1)
    has_metadata = (may_be_metadata(anchor) and not is_prompt(anchor)) or may_be_metadata(positive)
    return has_metadata or _is_corpus_text(positive) or (_is_corpus_text(anchor) and positive in unnamed)


def is_conventional_name(cell: str) -> bool:
    """Return whether `cell` is a common column name, which identifies a header row."""
    return "." not in cell and _is_header_word(cell)


def get_parent_column(field: str, columns: Iterable[str]) -> str:
    """Return the one of `columns` that contains `field`, such as 'metadata.file_name'. An exact match wins."""
    parents = [name for name in columns if f"{field}.".startswith(f"{name}.")]
    return max(parents, key=len, default=field)


def find_column(columns: Iterable[str], *names: str) -> str | None:
    """Return the one of `columns` that matches the earliest of `names`, or None."""
    columns = list(columns)
    by_normalized_name = {normalize_name(column): column for column in columns}
    matches = (name if name in columns else by_normalized_name.get(normalize_name(name)) for name in names)
    return next(filter(None, matches), None)


def find_pair_columns(columns: Iterable[str]) -> tuple[str | None, str | None]:
    """Return the anchor and the positive among `columns` by name. A role with no match, or with a tie, is None."""
    columns = [name for name in columns if not (is_negative(name) or is_metadata(name.partition(".")[0]))]

    def find_match(patterns: Iterable[str]) -> str | None:
        matches = next(filter(None, (list(filter(_compile_matcher(pattern), columns)) for pattern in patterns)), [])
        matches = [name for name in matches if "." not in name] or matches
        return matches[0] if len(matches) == 1 else None

    return find_match(_ANCHOR_PATTERNS), find_match(_POSITIVE_PATTERNS)
