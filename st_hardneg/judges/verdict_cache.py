"""Which stored verdicts a judge may reuse: those under its `cache_key`, or those of the same `LLMJudge` request."""

import json
import uuid
from functools import cached_property, partial
from inspect import isfunction, ismethod
from pathlib import Path

from st_hardneg.corpus.keys import compute_digest, hash_texts
from st_hardneg.judges.base import JudgeFunction, parse_verdict
from st_hardneg.judges.calls import CachedFunction
from st_hardneg.judges.chat import ChatClient
from st_hardneg.judges.llm import LLMJudge
from st_hardneg.judges.store import CallKey, ResultStore, StoreFormat
from st_hardneg.log import logger

VERDICT_FORMAT = StoreFormat(  # the number in the file name is the format version
    "verdicts-1.sqlite", "judges", "verdicts", "judge", ("query", "positive", "document"), "answer INTEGER"
)
# The metadata of a result set. The names contain a space, unlike the variable names that earlier releases stored.
_JUDGE_NAME, _KEY_TYPE = "judge name", "key type"


class VerdictCache:
    """The verdicts of `function`, shared by vetoing and calibration, and persisted in `directory` unless it is None."""

    def __init__(self, function: JudgeFunction, directory: Path | None) -> None:
        self._function, self._directory = function, directory
        self.name: str = getattr(function, "__name__", None) or type(function).__name__
        self._cache_key = getattr(function, "cache_key", None)
        if callable(self._cache_key):
            raise TypeError(f"The cache_key of the judge {self.name!r} is a function. Set it to a string.")
        self._request_judge: LLMJudge | None = None  # set if the verdicts are keyed by the request
        if self._cache_key is None and isinstance(function, LLMJudge) and _is_determined_by_request(function):
            self._request_judge = function

    def compute_keys(self, queries: list[str], positives: list[str], documents: list[str]) -> list[CallKey]:
        """Return the key of each call: the hashes of its texts, or of the messages that an `LLMJudge` would send."""
        if self._request_judge is None:
            return list(zip(*(hash_texts(texts).tolist() for texts in (queries, positives, documents)), strict=True))
        messages = map(self._request_judge.build_messages, queries, positives, documents)
        digests = (bytes.fromhex(compute_digest(json.dumps(item, sort_keys=True))) for item in messages)
        return [(int.from_bytes(digest, signed=True), 0, 0) for digest in digests]

    @cached_property
    def cached_function(self) -> CachedFunction[bool]:
        store = None if self._directory is None else self._open_store(self._directory)
        return CachedFunction(self._function, self.name, "verdict", partial(parse_verdict, judge_name=self.name), store)

    def _open_store(self, directory: Path) -> ResultStore:
        if self._cache_key is not None:
            return ResultStore(directory, VERDICT_FORMAT, self._cache_key, {})
        if (judge := self._request_judge) is not None:
            store = ResultStore(directory, VERDICT_FORMAT, judge.serialize_settings(), {_KEY_TYPE: "request"})
            _log_serverless_verdicts(judge, store)
            return store
        # A random key, so that no later run reuses these verdicts unless the user selects them by their alias.
        store = ResultStore(directory, VERDICT_FORMAT, uuid.uuid4().hex, {_JUDGE_NAME: self.name})
        _log_missing_cache_key(self.name, ismethod(self._function), store)
        return store


def _is_determined_by_request(judge: object) -> bool:
    """Return whether the class of `judge` overrides only those methods of `LLMJudge` that build the request."""
    methods = {name for base in (LLMJudge, ChatClient) for name, value in vars(base).items() if isfunction(value)}
    methods -= {"__init__", "__annotate_func__", "build_messages"}
    return all(getattr(type(judge), name) is getattr(LLMJudge, name) for name in methods)


def _log_missing_cache_key(name: str, is_method: bool, store: ResultStore) -> None:
    message = (
        f"The judge {name!r} has no cache_key, so it reuses no stored verdict. To reuse its verdicts across runs, "
        'set `judge.cache_key = "any name"`, and change that name whenever the judge changes.'
    ) + " A method takes no attribute, so first wrap it: `judge = functools.partial(judge)`." * is_method
    lines = [
        f'  judge.cache_key = "{item.alias}"  # {item.size:,} verdicts of '
        + (f"{name!r}" if _JUDGE_NAME in item.metadata else "an unnamed judge")
        for item in store.list_sets()
        if _KEY_TYPE not in item.metadata and item.metadata.get(_JUDGE_NAME, name) == name
    ]
    if lines:
        message += f" If it gave some of those in {store.path} and is unchanged, set their key (oldest first):"
    logger.warning("\n".join([message, *lines]))


def _log_serverless_verdicts(judge: LLMJudge, store: ResultStore) -> None:
    """Log how to select the verdicts that earlier releases stored for `judge`, keyed without server or messages."""
    code = compute_digest(judge.serialize_legacy_settings())
    for item in store.list_sets():
        if item.code == code:
            logger.warning(
                f"{store.path} holds {item.size:,} verdicts of model {judge.model!r} from an unknown server and "
                f'prompt, which are not reused. If both are unchanged, pass cache_key="{item.alias}" to LLMJudge, or '
                f"--llm-cache-key {item.alias} on the command line."
            )
