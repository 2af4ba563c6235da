"""The state of one command, from the first import of the app to the end of its last run."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from evalpipe.cache import project
from evalpipe.cache.reads import Reads, watch_reads
from evalpipe.cache.store import Cache
from evalpipe.core.call import Call, inside, running
from evalpipe.core.values import digest
from evalpipe.engine.executors.caller import Caller
from evalpipe.engine.pipeline import ExecutionSettings, Options
from evalpipe.llm.ledger import UNATTRIBUTED
from evalpipe.llm.session import Session, Shared
from evalpipe.llm.settings import ModelSettings
from evalpipe.results.provenance import git_state


def watch_user_code() -> None:
    """Put in place the process-wide hooks that users' code needs. Outside a run they do nothing."""
    from evalpipe.core.threads import follow_threads
    from evalpipe.llm.interception.hooks import intercept_requests

    project.import_from_source()
    watch_reads()
    follow_threads()
    intercept_requests()


class Command:
    """The runs of a sweep share its cache, limiters and budget. Use it as a context manager.

    `signature` tells it from other commands, for `--resume`.
    """

    def __init__(self, options: Options, signature: Any, caller: Caller | None = None) -> None:
        self.options = options
        self.caller = caller or Caller()
        self.shared = Shared()
        self.cache = None
        if options.cache:
            self.cache = Cache(options.outputs.absolute(), digest(signature)[:16], options.resume)
        self.has_unsaved = False
        self._sessions: list[Session] = []
        self._exits = ExitStack()
        self._imported_under: Mapping[str, str | None] = {}
        self._app_package: str | None = None
        self._apps_folder: Path | None = None
        self._forget_reads()

    def __enter__(self) -> Self:
        if self.cache:
            self._exits.enter_context(self.cache.saving(self.disk_failed))
        return self

    def __exit__(self, *_: object) -> None:
        self._exits.close()
        if self._imported_under:  # or later code would get the app with this command's settings
            project.forget_modules(self._app_package)

    @cached_property
    def git_state(self) -> tuple[str | None, bool | None]:
        return git_state()

    def session(self, models: Mapping[str, ModelSettings], execution: ExecutionSettings) -> Session:
        """The session of a new run."""
        session = Session(
            models,
            execution.retries,
            execution.timeout,
            execution.max_cost,
            sends=not self.options.dry_run,
            shared=self.shared,
            replies=self.cache.replies if self.cache else None,
            cache_folder=self.cache.folder if self.cache else None,
        )
        self._sessions.append(session)
        return session

    def use_environment(self, env: Mapping[str, str | None], package: str | None) -> None:
        """Have the app imported afresh, if it was last imported under other variables."""
        if env != self._imported_under:
            project.forget_modules(package)
            self._imported_under = env
            self._app_package = package
            self._apps_folder = None
            self._forget_reads()

    def reads_of(self, stage: str) -> Reads:
        """What a stage has read in any run so far, since its function may remember it."""
        self._reads.start_hashing()
        return self._stage_reads.setdefault(stage, Reads(shared=self._reads))

    @contextmanager
    def running(self, session: Session) -> Iterator[None]:
        """Inside, the run is in progress, and requests of no known row count for it as a whole."""
        with running(self._call(session, UNATTRIBUTED)), inside(None), self._in_apps_folder():
            yield

    @contextmanager
    def _in_apps_folder(self) -> Iterator[None]:
        """An app that changes the current folder keeps its own, and moves nothing of the run's."""
        home = Path.cwd()
        if self._apps_folder:
            os.chdir(self._apps_folder)
        try:
            yield
        finally:
            self._apps_folder = None if (now := Path.cwd()) == home else now
            if self._apps_folder:
                os.chdir(home)

    @contextmanager
    def importing(self, session: Session, stage: str) -> Iterator[None]:
        """Inside, users' code runs for a stage, and for none of its rows."""
        watch_user_code()
        call = self._call(session, stage)
        try:
            with self.running(session), inside(call):
                yield
        finally:
            call.has_ended = True

    def finish_batches(self) -> None:
        """Call this once the cache is saved."""
        for session in self._sessions:
            for queue in session.batch_queues.values():
                queue.finish()

    def disk_failed(self, error: OSError) -> None:
        self.has_unsaved = True
        for session in self._sessions:
            session.stop(self.unsaved(error))

    def unsaved(self, error: OSError) -> str:
        cause = os.strerror(error.errno) if error.errno else error
        return f"results can't be saved in {self.options.outputs}: {cause}"

    def _call(self, session: Session, stage: str) -> Call:
        return Call(session, stage, reads=self._reads, freshness=self.options.freshness(stage))

    def _forget_reads(self) -> None:
        self._reads = Reads(unhashed=set())
        self._stage_reads: dict[str, Reads] = {}
