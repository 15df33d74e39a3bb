"""A model behind one of the three APIs. Its maker's SDK carries the request and parses the stream's frames."""

import dataclasses
import importlib
import os
import ssl
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx2
import msgspec
from msgspec.structs import replace

from deadreckon.errors import ModelError, describe
from deadreckon.schemas.addresses import without_login
from deadreckon.services.agent import apis, failures
from deadreckon.services.agent.apis.common import Body, Reader, StreamError
from deadreckon.services.agent.model import Answer, OnText, Request, Transient
from deadreckon.services.agent.providers import ModelEndpoint

_TIMEOUT = httpx2.Timeout(600.0, connect=20.0)
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_PROXY_VARIABLES = "HTTPS_PROXY, HTTP_PROXY and ALL_PROXY"


class ServedModel:
    def __init__(self, endpoint: ModelEndpoint) -> None:
        self._endpoint, self._listing = endpoint, endpoint.listing
        self._sdk = importlib.import_module("anthropic" if endpoint.api == "messages" else "openai")
        terms = {"base_url": endpoint.url, "max_retries": 0, "timeout": _TIMEOUT}
        try:
            # Made apart, since the SDK's own prints a traceback when it is collected half made.
            terms["http_client"] = self._sdk.DefaultAsyncHttpxClient()
            if endpoint.api == "messages":
                self._client = self._sdk.AsyncAnthropic(**terms)
            else:
                self._client = self._sdk.AsyncOpenAI(api_key=os.environ.get("OPENAI_API_KEY") or "none", **terms)
        except (ValueError, OSError, httpx2.InvalidURL) as error:
            raise ModelError(
                f"no connection to the model can be set up: {without_login(describe(error))}. Check SSL_CERT_FILE, "
                f"and that {_PROXY_VARIABLES} are unset or begin with http://, https://, socks5:// or socks5h://."
            ) from error

    async def answer(self, request: Request, on_text: OnText) -> Answer:
        wire, sdk = apis.WIRES[request.form.api], self._sdk
        (body, prefix), reader = await apis.write(self._endpoint.name, request), wire.reader(request.turn)
        try:
            answer = await self._stream(wire.path, body, reader, on_text)
        except sdk.APIStatusError as error:
            raise self._failure(error.status_code, error.body, error.response.headers) from error
        except (sdk.APIConnectionError, httpx2.RequestError, ssl.SSLError) as error:
            raise self._unreachable(error) from error
        except (sdk.APIError, StreamError) as error:
            raise self._failure(200, error.body, {}) from error
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise Transient(f"the model's server sent something that is no reply: {error!r}") from error
        usage = answer.usage
        # Some servers close a call's JSON at the limit, and report a clean end.
        limits = [most for name in _OUTPUT_LIMITS if isinstance(most := body.get(name), int) and most > 0]
        visible = usage.output_tokens - usage.reasoning_tokens  # which is all that some servers limit
        at_limit = any(most == usage.output_tokens or most <= visible for most in limits)
        return dataclasses.replace(
            answer,
            ending="cut" if at_limit and answer.ending == "whole" else answer.ending,
            usage=replace(usage, cost=self._listing.cost(usage, reader.price_terms) if self._listing else None),
            request_digest=apis.digest(body),
            prefix=prefix,
        )

    async def _stream(self, path: str, body: Body, reader: Reader, on_text: OnText) -> Answer:
        events = self._sdk.AsyncStream[Any]
        async with await self._client.post(path, body=body, cast_to=object, stream=True, stream_cls=events) as stream:
            if stream.response.headers.get("content-type", "").startswith(("application/json", "text/html")):
                raise self._no_stream(await stream.response.aread())
            async for event in stream:
                if text := reader.take(event):
                    await on_text(text)
        return reader.finish()

    def _no_stream(self, data: bytes) -> Exception:
        with suppress(msgspec.DecodeError):
            if isinstance(value := msgspec.json.decode(data), dict) and value.get("error"):
                return StreamError(value)
        problem = f"{without_login(self._endpoint.url)} answered with no stream of events, so check that address"
        return ModelError(f"{problem}. It began: {data[:200]!r}")

    def _failure(self, status: int, body: object, headers: Any) -> ModelError:
        error = failures.from_response(status, body, headers, self._endpoint.key_variable)
        if len(key := self._client.api_key or "") > len("none"):  # some servers quote the key that they refuse
            error.args = (str(error).replace(key, f"[secret {self._endpoint.key_variable}]"),)
        return error

    def _unreachable(self, error: BaseException) -> ModelError:
        causes = list(_causes(error))
        where = f"cannot reach the model's server at {without_login(self._endpoint.url)}"
        if any(isinstance(cause, httpx2.LocalProtocolError | UnicodeError) for cause in causes):
            remedy = f"Check {self._endpoint.key_variable} for stray characters."
            return ModelError(f"{where}: a header cannot be sent. {remedy}")
        text = f"{where}: {describe(next((cause for cause in reversed(causes) if str(cause)), error))}"
        if any(isinstance(cause, ssl.SSLCertVerificationError) for cause in causes):
            return ModelError(f"{text}. To trust its authority, set SSL_CERT_FILE.")
        wrong_scheme = any(getattr(cause, "reason", None) == "WRONG_VERSION_NUMBER" for cause in causes)
        if wrong_scheme or any(isinstance(cause, httpx2.ProxyError) and "407" in str(cause) for cause in causes):
            return ModelError(f"{text}. Check that address, and {_PROXY_VARIABLES}.")
        return Transient(text)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__
