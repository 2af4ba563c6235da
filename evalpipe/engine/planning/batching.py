"""Finds the stages whose model has `batch`, and refuses those that can't be batched."""

from collections.abc import Sequence
from dataclasses import replace

from evalpipe.core.errors import UsageError
from evalpipe.core.evaluator import Evaluator
from evalpipe.core.target import Target
from evalpipe.engine.pipeline import Options, Pipeline
from evalpipe.engine.plan import Stage, Work
from evalpipe.llm.settings import ModelSettings
from evalpipe.llm.transports.selection import needs_responses_api


def marked(stage: Stage[Work], pipeline: Pipeline, options: Options) -> Stage[Work]:
    """The stage, with `is_batched` set if it is."""
    models = [model.settings(pipeline.session) for model in stage.models]
    if not (batched := [settings for settings in models if settings.batch]):
        return stage
    if reason := _why_not(stage, batched[0], options):
        with stage.located():
            raise UsageError(f"uses {batched[0].name} with `batch`, but {reason}.")
    return replace(stage, is_batched=True)


def _why_not(stage: Stage[Work], settings: ModelSettings, options: Options) -> str | None:
    if stage.conversation:
        return "each turn of a conversation would wait for a batch. Give it a model without"
    if stage.work.runs_user_code:
        return "your own code waits for each reply. Only prompts and judges can be batched"
    if not stage.work.templates:
        return "embeddings are not batched. Only prompts and judges are"
    if not options.cache:
        return "the cache is off, and a batch is picked up again through the cache"
    if options.until_decided:
        return "--until-decided takes rows in many small turns, each of which could take a day"
    if settings.reads_remotely:
        return "it reads the web or a remote file, so its replies are never stored"
    if needs_responses_api(settings):
        return "these settings need the Responses API, and only chat requests are batched"
    if settings.provider == "anthropic" and "response_format" in settings.params:
        return "Anthropic's batches take no `response_format`"
    return None


def check_untimed(target: Stage[Target], evaluators: Sequence[Stage[Evaluator]]) -> None:
    for stage in evaluators:
        if target.is_batched and stage.is_timing:
            with stage.located():
                raise UsageError("reads the target's latency, which a batch does not have.")
