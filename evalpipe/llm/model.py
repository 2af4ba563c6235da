"""`evalpipe.Model`."""

import os
from functools import cache
from typing import Any

from pydantic import ValidationError

from evalpipe.core.call import CALL, Call, candidate_calls, inside
from evalpipe.core.errors import RowError, UsageError, at, suggest
from evalpipe.core.loop import ENGINE, running_loop
from evalpipe.core.secrets import load_environment
from evalpipe.core.values import digest
from evalpipe.llm.client import Client
from evalpipe.llm.reply import Message, Reply
from evalpipe.llm.session import Session
from evalpipe.llm.settings import ModelSettings
from evalpipe.llm.tools import read_tools


class Model:
    """A model to call from your own code, by its litellm name.

    Inside a run the name may also be a key of the spec's `models`, and requests are replayed and
    share the run's limits, cost and tracing. `options` are those of a `models` entry, such as
    `api_base`, `version` or `params={"max_tokens": 500}`.
    """

    def __init__(self, name: str, **options: Any) -> None:
        for option in options.keys() - ModelSettings.model_fields.keys():
            hint = suggest(option, ModelSettings.model_fields)
            raise UsageError(
                f'Model has no option "{option}".{hint} Provider settings go in params.'
            )
        self.name = name
        self.options = options
        self._key = (name, digest(options)) if options else name

    @classmethod
    def of(cls, given: Any) -> "Model":
        """From a name, the settings of a `models` entry, or a Model."""
        if isinstance(given, dict) and isinstance(given.get("name"), str):
            return cls(**given)
        if not isinstance(given, str | Model):
            raise UsageError("needs a name for its model.", ("model",))
        return given if isinstance(given, Model) else cls(given)

    def __repr__(self) -> str:
        return f"Model({self.name!r})"

    def complete(self, prompt: str | list[Message], system: str | None = None) -> str:
        """The text of the reply to a prompt, or to a list of chat messages."""
        return ENGINE.run(self._complete(_call(), prompt, system, bool(running_loop())))

    async def acomplete(self, prompt: str | list[Message], system: str | None = None) -> str:
        """`complete` for async code."""
        return await ENGINE.arun(self._complete(_call(), prompt, system))

    def chat(
        self, messages: str | list[Message], tools: Any = None, schema: dict[str, Any] | None = None
    ) -> Message:
        """The whole reply as a message in OpenAI's format, with any `tool_calls`."""
        return ENGINE.run(self._chat(_call(), messages, tools, schema, bool(running_loop())))

    async def achat(
        self, messages: str | list[Message], tools: Any = None, schema: dict[str, Any] | None = None
    ) -> Message:
        """`chat` for async code."""
        return await ENGINE.arun(self._chat(_call(), messages, tools, schema))

    def embed(self, texts: list[str]) -> list[list[float]]:
        """A vector for each text, from an embedding model."""
        return ENGINE.run(self._embed(_call(), texts, bool(running_loop())))

    async def aembed(self, texts: list[str]) -> list[list[float]]:
        """`embed` for async code."""
        return await ENGINE.arun(self._embed(_call(), texts))

    async def reply(self, messages: list[Message], **wishes: Any) -> Reply:
        """The whole reply, for targets and judges. `wishes` are those of `Client.chat`."""
        return await ENGINE.arun(self._reply(_call(), messages, **wishes))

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
            made = Client(session, self.settings(session))
            session.check_with_provider(made.settings)
            session.clients[key] = made
        client: Client = session.clients[key]
        return client

    async def _complete(
        self, call: Call, prompt: Any, system: str | None, blocks_loop: bool = False
    ) -> str:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        opening = [{"role": "system", "content": system}] if system else []
        reply = await self._reply(call, [*opening, *messages], blocks_loop=blocks_loop)
        call.reasoning = reply.reasoning or call.reasoning
        return reply.whole().text

    async def _chat(
        self, call: Call, prompt: Any, tools: Any, schema: Any, blocks_loop: bool = False
    ) -> Message:
        messages = (
            [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        )
        wishes = {"tools": read_tools(tools), "schema": schema, "blocks_loop": blocks_loop}
        reply = await self._reply(call, messages, **wishes)
        call.reasoning = reply.reasoning or call.reasoning
        return reply.whole().message()

    async def _reply(self, call: Call, messages: list[Message], **wishes: Any) -> Reply:
        with inside(None):  # the client's own files and requests are not the app's
            return await self._client_for(call).chat(call, messages, **wishes)

    async def _embed(
        self, call: Call, texts: list[str], blocks_loop: bool = False
    ) -> list[list[float]]:
        with inside(None):
            return await self._client_for(call).embed(call, list(texts), blocks_loop)

    def _client_for(self, call: Call) -> Client:
        if client := call.session.clients.get(self._key):
            return client  # type: ignore[no-any-return]
        try:
            with at(subject="the call"):
                return self.client(call.session)
        except UsageError as error:
            if not call.session.is_run:
                raise
            call.is_stopped = True
            raise call.session.stop(str(error)) from None


def _call() -> Call:
    calls = candidate_calls()
    if len(calls) > 1:
        raise RowError(
            "several runs are in progress, and this thread is not known to work for any of them. "
            "Start it inside the function, or hand it work through a ThreadPoolExecutor."
        )
    if calls:
        return calls[0]
    inherited = CALL.get()
    if inherited and inherited.session.process != os.getpid():
        return Call(_standalone(os.getpid(), inherited), "", inherited.trial)
    return Call(_standalone(os.getpid(), None), "")


@cache
def _standalone(process: int, inherited: Call | None) -> Session:
    """Serves models outside any run. A forked child still knows the models of its parent's run."""
    return Session(inherited.session.models if inherited else {}, is_run=False)
