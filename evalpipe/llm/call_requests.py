"""A call's model requests as a whole: those unseen or failed, and what its end does to them."""

import time

from evalpipe.core.call import Call, Usage
from evalpipe.core.errors import Stop
from evalpipe.core.secrets import scrub
from evalpipe.core.values import preview
from evalpipe.llm.ledger import Status

UNSEEN_CLIENT = "the app makes model requests with a client that evalpipe can't measure or replay"


def count_unseen(call: Call) -> None:
    """A model request is about to go through a client whose replies can't be read."""
    try:
        call.session.check_sending()
    except Stop:
        call.is_stopped = True
        raise
    if call.row is None:
        call.session.pay_for_unseen(call, Usage.unknown(), UNSEEN_CLIENT)
    else:
        call.unseen_requests += 1  # its spans may yet report the tokens


def end_call(call: Call, is_error: bool) -> None:
    """Close the streams that a call left open. After an error, give up its last sampled reply.

    That reply may be the error's cause. One that an earlier run paid for is kept for other code,
    so that mending a slip in the function costs nothing. So are a conversation's earlier turns.
    """
    for exchange in call.exchanges:
        if exchange.close_stream:
            exchange.close_stream()
    replies = call.session.replies
    if not is_error or replies is None or call.is_stopped or call.is_spot_check:
        return
    for exchange in reversed(call.exchanges[call.exchanges_before :]):
        if exchange.status is Status.FAILED:  # that is the likelier cause
            return
        if exchange.request.is_embedding:
            continue
        if exchange.key and exchange.stored:
            group = exchange.endpoint.group
            if exchange.status is Status.ANSWERED:
                replies.drop(group, exchange.key)
            elif exchange.status is Status.REPLAYED:
                doubted = exchange.stored._replace(time=time.time(), failed_under=call.code)
                replies.put(group, exchange.key, doubted)
        return


def unanswered_failure(call: Call) -> str | None:
    """The error of a request that failed, and was not answered when it was made again."""
    answered = {
        each.digest for each in call.exchanges if each.status in (Status.ANSWERED, Status.REPLAYED)
    }
    for each in call.exchanges:
        if each.status is Status.FAILED and each.digest not in answered:
            return preview(scrub(f"{each.endpoint.settings.name}: {each.error}"), 300)
    return None
