"""One conversation in progress: the loop of the user's turns and the agent's."""

import asyncio
import inspect
import threading
import time
import uuid
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from evalpipe.core import streams
from evalpipe.core.call import CALL, Call, inside
from evalpipe.core.errors import RowError
from evalpipe.core.fields import is_async
from evalpipe.core.loop import ENGINE, wait
from evalpipe.core.score import USER_FAILED
from evalpipe.core.values import as_text, plain, unpacked
from evalpipe.llm.protocols import text_of
from evalpipe.llm.reply import Message
from evalpipe.llm.seen_calls import seen_calls
from evalpipe.llm.session import Shared
from evalpipe.targets.conversations import replies
from evalpipe.targets.conversations.environment import Environment
from evalpipe.targets.conversations.users import Said, SimulatedUser
from evalpipe.targets.prompt import PromptCall
from evalpipe.traces import conventions

if TYPE_CHECKING:
    from evalpipe.targets.conversations.target import ConversationTarget

_MOST_STEPS = 30
"""How often a prompt's model may call tools within one turn."""
_NOT_RUN = "This call was recorded, and not run."

_open: set["Dialogue"] = set()
_opening = threading.Lock()


class Dialogue:
    """A conversation between a target and its user.

    `messages` is the transcript so far, and `step` opens the message of an error that comes now.
    The loop is a coroutine. For a plain function it blocks, and so needs no event loop.
    """

    def __init__(self, target: "ConversationTarget", arguments: dict[str, Any]) -> None:
        call = CALL.get()
        assert call
        call.dialogue = self
        self.call: Call = call
        self.target = target
        self.arguments = arguments
        self.session = str(uuid.uuid4())
        self.messages: list[Message] = []
        self.step = ""
        self.user: SimulatedUser | None = None
        self.environment: Environment | None = None
        self._is_async = target.is_async
        self._history: list[Message] = []
        """What the agent is given: the transcript without the calls that it did not return."""
        self._is_given_up = False

    async def hold(
        self, script: list[Message], for_user: dict[str, Any], for_environment: dict[str, Any]
    ) -> dict[str, Any]:
        """The row's output."""
        target = self.target
        if target.simulator:
            self.user = SimulatedUser(target.simulator, for_user, self.call)
        if target.environment:
            self.environment = Environment(target.environment, for_environment, self.session)
        with _opening:
            _open.add(self)
            self._is_given_up = self._is_given_up or self.call.session.shared.has_ended
        try:
            if not self.environment:
                return self._output(*await self._take_turns(script), None)
            return await self._hold_in(self.environment, script)
        finally:
            with _opening:
                _open.discard(self)

    def give_up(self) -> None:
        """From any thread: take no further turn, and close the environment."""
        self._is_given_up = True
        if self.environment:
            self.environment.close_soon()

    async def _hold_in(self, environment: Environment, script: list[Message]) -> dict[str, Any]:
        try:
            await self._untimed("the environment failed to start", environment.enter)
            turns, ended = await self._take_turns(script)
            state = await self._untimed("the environment's state can't be read", environment.state)
        except BaseException:
            with inside(None):  # or a timeout's signal would interrupt this too
                await environment.close_after_error(self._settled)
            raise
        await self._untimed("the environment failed to close", environment.close)
        return self._output(turns, ended, state)

    async def _take_turns(self, script: list[Message]) -> tuple[int, str]:
        """How many turns there were, and what ended them."""
        turns = 0
        waiting = script[::-1]
        while True:
            while waiting and waiting[-1]["role"] != "user":
                self._add([waiting.pop()])
            if not self.user and not waiting:
                return turns, "script"
            if turns == self.target.max_turns:
                return turns, "max_turns"
            said = await self._ask_user(turns + 1) if self.user else Said(waiting.pop(), False)
            if said.message:
                turns += 1
                await self._answer(said.message, turns)
            if said.is_done:
                return turns, "user"

    async def _ask_user(self, turn: int) -> Said:
        assert self.user
        self._begin(f"{USER_FAILED}at turn {turn}")
        self.call.count_requests(opened=1)  # which keeps its time out of the agent's
        try:
            said: Said = await self._on_engine(self.user.speak(self.messages))
        finally:
            self.call.count_requests(opened=-1)
        return said

    async def _answer(self, message: Message, turn: int) -> None:
        self._begin(f"turn {turn}")
        self._add([message])
        if isinstance(self.target.fn, PromptCall):
            await self._answer_by_prompt(self.target.fn, message)
            return
        spans_before = len(self.call.spans)
        returned = await self._call_agent(self._arguments_for(message))
        added = replies.added_messages(returned, text_of(message["content"]), f"call_{turn}")
        if not any(each.get("tool_calls") for each in added):
            calls = conventions.tool_calls(self.call.spans[spans_before:])
            calls = calls or seen_calls(self.call.exchanges[self.call.exchanges_before :])
            self.messages += replies.calls_as_messages(calls, f"call_{turn}")
        self._add(added)

    async def _call_agent(self, arguments: dict[str, Any]) -> Any:
        target = self.target
        if target.kind != "run_fn":
            return await self._on_engine(target.call_agent(arguments))
        if self._is_async and not is_async(target.fn):  # it must not block the environment's loop
            return await streams.awhole(await asyncio.to_thread(target.call_agent, arguments))
        return await self._settled(target.call_agent(arguments))

    async def _answer_by_prompt(self, prompt: PromptCall, message: Message) -> None:
        """The model is asked again after its calls, for as long as the environment runs them."""
        values = {**self.target.params, **self._arguments_for(message)}
        start = len(self._history)
        for _ in range(_MOST_STEPS):
            reply = await self._on_engine(prompt.ask(values, self._history[start:]))
            self._add([reply.message()])
            for call in reply.message().get("tool_calls", ()):
                result = await self._run_tool(call["function"], prompt.tool_names(values))
                self._add([{"role": "tool", "tool_call_id": call["id"], "content": result}])
            if not reply.tool_calls or not self.environment:
                return
            self._begin(self.step)
        raise RowError(f"the model called tools {_MOST_STEPS} times in a row, and never replied")

    async def _run_tool(self, function: dict[str, str], offered: list[str]) -> str:
        """A call that is wrong is the model's mistake, which it is told of."""
        name = function["name"]
        arguments = unpacked(function["arguments"] or "{}")
        if not self.environment:
            return _NOT_RUN
        if name not in offered:
            return f"Error: there is no tool {name}."
        if not callable(tool := getattr(self.environment.value, name, None)):
            raise RowError(f'the environment has no method "{name}" to run that tool with')
        try:
            return as_text(plain(await self._settled(tool(**arguments))))
        except Exception as error:
            return f"Error: {error}"

    def _arguments_for(self, message: Message) -> dict[str, Any]:
        offered = {
            "input": text_of(message["content"]),
            "session": self.session,
            "environment": self.environment and self.environment.value,
            "messages": self._history,
        }
        arguments = dict(self.arguments)
        for name, path in self.target.turn_inputs.items():
            value = offered[path.column]
            if path.column == "messages":  # a copy, since a function may change it
                value = plain(value) if self.target.kind == "run_fn" else list(self._history)
            arguments[name] = path.follow(value)
        return arguments

    def _add(self, messages: list[Message]) -> None:
        self.messages += messages
        self._history += messages

    def _begin(self, step: str) -> None:
        if self._is_given_up:
            raise RowError("the conversation was given up")
        self.step = step
        self.call.start_clock()

    async def _untimed(self, step: str, work: Callable[..., Coroutine[Any, Any, Any]]) -> Any:
        """A step of the environment's, whose time is not the agent's."""
        self._begin(step)
        began = time.perf_counter()
        result = await work(self._settled)
        self.call.waited += (
            time.perf_counter() - began - (self.call.waited - self.call.waited_before)
        )
        return result

    async def _settled(self, value: Any) -> Any:
        """The value, or what it comes to if it has to be awaited."""
        if not inspect.isawaitable(value):
            return value
        return await value if self._is_async else wait(value)

    async def _on_engine(self, work: Coroutine[Any, Any, Any]) -> Any:
        return await ENGINE.arun(work) if self._is_async else ENGINE.run(work)

    def _output(self, turns: int, ended: str, state: Any) -> dict[str, Any]:
        self.step = ""
        return {
            "messages": self.messages,
            "reply": replies.last_reply(self.messages),
            "tool_calls": replies.calls_in(self.messages),
            "turns": turns,
            "ended": ended,
            "state": state,
        }


def give_up_all(command: Shared | None) -> None:
    """End a command's open conversations, or all, and wait for their environments to close."""
    with _opening:
        dialogues = [each for each in _open if command in (None, each.call.session.shared)]
        if command:
            command.has_ended = True
    for dialogue in dialogues:
        dialogue.give_up()
    for dialogue in dialogues:
        if dialogue.environment:
            dialogue.environment.wait_until_closed()
