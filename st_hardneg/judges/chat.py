"""A client for OpenAI-compatible chat servers, which separates a refused input from a configuration error."""

import asyncio
import json
import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import urlsplit

from st_hardneg.judges.concurrency import NoResultError

Messages = list[dict[str, str]]

MAX_CONNECT_SECONDS = 10
REFUSAL_STATUSES = (400, 413, 422, 451)  # may concern one input, such as a filtered or overlong text
_MODERATION_PATTERN = re.compile(r"moderation|flagged|guardrail|content.filter", re.IGNORECASE)  # some use status 403
_SCHEMA_PATTERN = re.compile(r"response.format|json.schema|structured.output", re.IGNORECASE)


class InternalServerError(ConnectionError):
    """Every attempt got status 500. The server may be broken, or may fail only on this input."""


def serialize_texts(texts: Mapping[str, str], max_characters: int) -> str:
    """Return `texts`, each truncated to `max_characters`, as a one-line JSON object that is safe within a prompt."""
    data = json.dumps({name: text[:max_characters] for name, text in texts.items()}, ensure_ascii=False)
    # Servers parse `<|im_end|>` and `[INST]` as special tokens anywhere in a message, so escape their brackets.
    return data.replace("<", "\\u003c").replace("[", "\\u005b")


class ChatClient:
    """Sends chat requests to `model`. `LLMJudge` documents the arguments.

    It sets no `temperature` and no token limit: OpenAI's reasoning models reject `temperature=0` and `max_tokens`, and
    a thinking model may spend any limit before its reply begins.
    """

    def __init__(
        self,
        model: str,
        base_url: str | None,
        api_key_variable: str,
        timeout: float,
        max_retries: int,
        request_options: Mapping[str, Any] | None,
    ) -> None:
        self.model, self.base_url = model, base_url or os.environ.get("OPENAI_BASE_URL") or None
        self.api_key_variable, self.timeout, self.max_retries = api_key_variable, timeout, max_retries
        self.request_options = dict(request_options or {})
        self._is_schema_rejected = False
        if self.base_url is not None and not self.base_url.startswith(("http://", "https://")):
            raise ValueError("base_url must start with http:// or https://, as in http://localhost:8000/v1.")
        if self.base_url is not None and "@" in urlsplit(self.base_url).netloc:
            raise ValueError(
                f"base_url contains credentials, which logs would show. Put the key in {api_key_variable}."
            )
        if not api_key_variable.isidentifier():
            raise ValueError("api_key_variable must be the name of an environment variable, not the key itself.")
        if self.base_url is None and not os.environ.get(api_key_variable):
            raise ValueError(f"{model!r} needs a server: pass base_url, or set {api_key_variable} to use OpenAI's.")
        if timeout is not None and not timeout > 0:
            raise ValueError(f"timeout={timeout} must be a positive number of seconds.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_client"}  # it holds the API key

    def serialize_settings(self) -> str:
        """Return everything besides the messages that determines a reply, for use in a cache key."""
        return json.dumps([(self.base_url or "").rstrip("/"), self.model, self.request_options], sort_keys=True)

    @cached_property
    def _client(self) -> Any:
        from openai import AsyncOpenAI, DefaultAsyncHttpxClient, Timeout

        timeout = self.timeout

        class DeadlineClient(DefaultAsyncHttpxClient):
            """Limits each attempt as a whole. The library's timeout restarts with every byte that arrives."""

            async def send(self, request: Any, **options: Any) -> Any:
                from httpx2 import ReadTimeout

                try:
                    async with asyncio.timeout(timeout):
                        response = await super().send(request, **options)
                        await response.aread()
                        return response
                except TimeoutError:
                    raise ReadTimeout("The deadline passed.", request=request) from None

        return AsyncOpenAI(
            api_key=os.environ.get(self.api_key_variable, "").strip() or "no-key",
            base_url=self.base_url,
            timeout=Timeout(None, connect=MAX_CONNECT_SECONDS),
            max_retries=self.max_retries,
            http_client=DeadlineClient(),
        )

    async def request_reply(self, messages: Messages, schema: Mapping[str, Any] | None = None) -> str:
        """Return the reply to `messages` without its reasoning. It is empty if the model produced no text.

        Args:
            messages: The chat messages.
            schema: The JSON schema to request. A server may ignore or reject it, so validate the reply.

        Raises:
            NoResultError: The server or the model refused the request, which may be due to these messages.
            ConnectionError: The request failed for a reason that is independent of the messages.
        """
        from openai import APIStatusError, APITimeoutError, OpenAIError

        uses_schema = schema is not None and not (self._is_schema_rejected or "response_format" in self.request_options)
        response_format = {"type": "json_schema", "json_schema": {"name": "reply", "strict": True, "schema": schema}}
        options = {"response_format": response_format if uses_schema else None, **self.request_options}
        fields = {name: value for name, value in options.items() if value is not None}
        create = self._client.chat.completions.create
        try:
            return self._extract_reply(await create(model=self.model, messages=messages, extra_body=fields))
        except (AttributeError, LookupError, TypeError, ValueError):  # first: a decode error is also an OpenAIError
            raise ConnectionError("The server's response is not a chat completion. Does base_url end in /v1?") from None
        except APITimeoutError:
            raise ConnectionError(
                f"The request to model {self.model!r} timed out (timeout={self.timeout}, "
                f"max_retries={self.max_retries}). Check base_url, raise timeout, or lower judge_concurrency."
            ) from None
        except OpenAIError as error:
            status, cause = error.status_code if isinstance(error, APIStatusError) else None, self._redact_key(error)
        if uses_schema and status in (400, 422, 500, 501) and _SCHEMA_PATTERN.search(cause):
            self._is_schema_rejected = True
            return await self.request_reply(messages)
        if status in REFUSAL_STATUSES or (status == 403 and _MODERATION_PATTERN.search(cause)):
            raise NoResultError(f"The server refused the request to model {self.model!r}: {cause:.300}")
        hint = " Check base_url." if status is None else f" Check {self.api_key_variable}." if status == 401 else ""
        error_class = InternalServerError if status == 500 else ConnectionError
        raise error_class(f"The request to model {self.model!r} failed: {cause:.300}{hint}")

    def _extract_reply(self, completion: Any) -> str:
        if (error := getattr(completion, "error", None)) or completion.choices == []:  # with status 200
            raise NoResultError(f"The response of {self.model!r} has no choices. {self._redact_key(error or ''):.300}")
        choice = completion.choices[0]
        if choice.finish_reason == "content_filter":
            raise NoResultError(f"A content filter blocked the reply of {self.model!r}.")
        if refusal := choice.message.refusal:
            raise NoResultError(f"{self.model!r} refused: {self._redact_key(refusal):.300}")
        content = choice.message.content or ""
        if isinstance(content, list):  # typed parts, of which some may be reasoning
            content = "".join(part["text"] for part in content if part["type"] == "text")
        # A server without a reasoning parser leaves the reasoning in the content. A token limit may leave it unclosed.
        reply = content.rpartition("</think>")[2].partition("<think>")[0].strip()
        if not reply and choice.finish_reason == "length":
            raise NoResultError(
                f"{self.model!r} reached its token limit before it replied. Remove max_tokens from request_options, "
                "or raise the server's context length."
            )
        return reply

    def _redact_key(self, message: object) -> str:
        return str(message).replace(self._client.api_key, "…")  # some servers echo a rejected key
