"""Lets a worker process use objects of the main process: the reply cache and the ledger."""

import os
import pickle
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener
from typing import Any

from evalpipe.core.call import inside

Ask = Callable[[bytes], bytes]


@dataclass(frozen=True)
class Proxy:
    """A handle sent to a worker, where `connect` gives a stand-in with the object's methods."""

    number: int
    open_line: Callable[[], Ask]

    def connect(self) -> Any:
        return _StandIn(self.number, self.open_line())


class _StandIn:
    """An object whose methods are those of an object in the main process."""

    def __init__(self, number: int, ask: Ask) -> None:
        self._number = number
        self._ask = ask
        self._lock = threading.Lock()

    def __getattr__(self, method: str) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                answer = self._ask(pickle.dumps((self._number, method, args, kwargs)))
            value, error = pickle.loads(answer)
            if error:
                raise RuntimeError(f"the main process failed: {error}")
            return value

        return call


class _Server:
    """The main process's end: it calls the methods that workers ask for."""

    def __init__(self) -> None:
        self._targets: list[Any] = []
        self._is_closed = False

    def _proxy(self, target: Any, open_line: Callable[[], Ask]) -> Proxy:
        self._targets.append(target)
        return Proxy(len(self._targets) - 1, open_line)

    def _answer(self, question: bytes) -> bytes:
        number, method, args, kwargs = pickle.loads(question)
        try:
            return pickle.dumps((getattr(self._targets[number], method)(*args, **kwargs), None))
        except Exception as error:
            return pickle.dumps((None, repr(error)))

    @staticmethod
    def _start(work: Callable[..., None], *args: Any) -> None:
        with inside(None):
            threading.Thread(target=work, args=args, name="evalpipe-proxy", daemon=True).start()


class SocketServer(_Server):
    """A server for this machine's workers, on a local socket or pipe that needs a random key."""

    def __init__(self) -> None:
        super().__init__()
        self._key = os.urandom(32)
        self._listener = Listener(backlog=128, authkey=self._key)
        self._start(self._accept)

    def proxy(self, target: Any) -> Proxy:
        return self._proxy(target, partial(_socket_line, self._listener.address, self._key))

    def close(self) -> None:
        self._is_closed = True
        with suppress(OSError):
            Client(self._listener.address).close()  # wakes the thread that waits to accept
        self._listener.close()

    def _accept(self) -> None:
        while not self._is_closed:
            with suppress(OSError, EOFError, AuthenticationError):
                self._start(self._serve, self._listener.accept())

    def _serve(self, connection: Any) -> None:
        with connection, suppress(OSError, EOFError):
            while True:
                connection.send_bytes(self._answer(connection.recv_bytes()))


def _socket_line(address: Any, key: bytes) -> Ask:
    connection = Client(address, authkey=key)

    def ask(question: bytes) -> bytes:
        connection.send_bytes(question)
        return connection.recv_bytes()

    return ask


class DaskServer(_Server):
    """A server for a cluster's workers, which may reach this machine only through dask."""

    def __init__(self, client: Any) -> None:
        import distributed

        super().__init__()
        self._queue = partial(distributed.Queue, client=client)
        self._questions = self._queue(f"evalpipe-{uuid.uuid4().hex}")
        self._questions.qsize()  # makes sure that it exists before a worker needs it
        self._start(self._serve)

    def proxy(self, target: Any) -> Proxy:
        return self._proxy(target, partial(_dask_line, self._questions.name))

    def close(self) -> None:
        self._is_closed = True
        with suppress(OSError):
            self._questions.put(["", b""])

    def _serve(self) -> None:
        answers: dict[str, Any] = {}
        with suppress(Exception):  # the cluster is gone, which its pool reports
            while True:
                name, question = self._questions.get()
                if self._is_closed:
                    return
                if name not in answers:
                    answers[name] = self._queue(name)
                answers[name].put(self._answer(question))


def _dask_line(name: str) -> Ask:
    import distributed

    client = distributed.get_client()
    questions = distributed.Queue(name, client)
    answers = distributed.Queue(f"{name}-{uuid.uuid4().hex}", client)

    def ask(question: bytes) -> bytes:
        questions.put([answers.name, question])
        return bytes(answers.get(timeout=60))

    return ask
