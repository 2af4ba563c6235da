"""`evalpipe.Model`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from evalpipe.core.call import CALL, Call, possible_calls
from evalpipe.core.errors import UsageError, at, suggest
from evalpipe.core.loop import ENGINE
from evalpipe.core.secrets import load_environment
from evalpipe.core.values import digest
from evalpipe.llm.client import Client, Message, Reply
from evalpipe.llm.session import STANDALONE, Session
from evalpipe.llm.settings import ModelSettings


class Model:
    """A model to call from your own code, by its litellm name.

    Inside a run the name may also be a key of the spec's `models`, and calls share the run's
    limits, cost and tracing. `options` are those of a `models` entry, such as `api_base`,
    `version` or `params={"temperature": 0}`.
    """

    def __init__(self, name: str, **options: Any) -> None:
        for option in options.keys() - ModelSettings.model_fields.keys():
            hint = suggest(option, ModelSettings.model_fields)
            raise UsageError(
                f'Model has no option "{option}".{hint} Provider settings go in params.'
            )
        self.name, self.options = name, options
        self._made_in = id(CALL.get())
        self._key = (name, digest(options)) if options else name

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    def complete(self, prompt: str | list[Message], system: str | None = None) -> str:
        """The text of the reply to a prompt, or to a list of chat messages."""
        return ENGINE.run(self._complete(self._call(), prompt, system))

    async def acomplete(self, prompt: str | list[Message], system: str | None = None) -> str:
        """`complete` for async code."""
        return await ENGINE.arun(self._complete(self._call(), prompt, system))

    def embed(self, texts: list[str]) -> list[list[float]]:
        """A vector for each text, from an embedding model."""
        return ENGINE.run(self._embed(self._call(), texts))

    async def aembed(self, texts: list[str]) -> list[list[float]]:
        """`embed` for async code."""
        return await ENGINE.arun(self._embed(self._call(), texts))

    async def reply(self, messages: list[Message], **wishes: Any) -> Reply:
        """The whole reply, for targets and judges. `wishes` are those of `Client.chat`."""
        return await ENGINE.arun(self._reply(self._call(), messages, **wishes))

    def settings(self, session: Session) -> ModelSettings:
        """What its name and options come to in a session."""
        try:
            return session.settings(self.name, self.options)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UsageError(f"has a bad {problem['loc'][0]}: {problem['msg']}") from None

    def client(self, session: Session) -> Client:
        if not session.is_run:  # no run has read the environment, and it may change between calls
            load_environment()
            settings = self.settings(session)
            key: Any = digest([settings, settings.endpoint, settings.key])
        else:
            key = self._key
        if key not in session.clients:
            with at(subject="the call"):
                session.clients[key] = Client(session, self.settings(session))
        client: Client = session.clients[key]
        return client

    async def _complete(self, call: Call, prompt: Any, system: str | None) -> str:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        opening = [{"role": "system", "content": system}] if system else []
        reply = await self._reply(call, [*opening, *messages])
        call.reasoning = reply.reasoning or call.reasoning
        return reply.whole().text

    async def _reply(self, call: Call, messages: list[Message], **wishes: Any) -> Reply:
        with self._client_for(call) as client:
            return await client.chat(call, messages, **wishes)

    async def _embed(self, call: Call, texts: list[str]) -> list[list[float]]:
        with self._client_for(call) as client:
            return await client.embed(call, list(texts))

    @contextmanager
    def _client_for(self, call: Call) -> Iterator[Client]:
        token = CALL.set(None)  # the client's files and connections are not reads of the caller
        call.count_requests(opened=1)
        try:
            client = call.session.clients.get(self._key) or self.client(call.session)
            if call.reads is not None:
                call.reads.add_model(self.name, call.session, client.live)
            yield client
        finally:
            call.count_requests(opened=-1)
            CALL.reset(token)

    def _call(self) -> Call:
        calls = possible_calls()
        if len(calls) < 2:
            return calls[0] if calls else Call(STANDALONE, "")
        likely = [call for call in calls if call.reads.names_models] or calls
        return next((call for call in calls if id(call) == self._made_in), likely[0])
