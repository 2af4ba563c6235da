"""A small shop, and an agent that looks after its orders by keyword, so that it needs no model."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

ORDERS = {
    "1001": {"item": "kettle", "status": "pending", "address": "4 Elm Road"},
    "1002": {"item": "desk lamp", "status": "pending", "address": "18 Quay Street"},
    "1003": {"item": "wool blanket", "status": "pending", "address": "7 Mill Lane"},
    "1004": {"item": "toaster", "status": "shipped", "address": "52 Park Avenue"},
    "1005": {"item": "bookshelf", "status": "shipped", "address": "9 Hill Street"},
    "1006": {"item": "teapot", "status": "delivered", "address": "31 Bridge Road"},
    "1007": {"item": "headphones", "status": "delivered", "address": "2 Orchard Lane"},
    "1008": {"item": "wall clock", "status": "delivered", "address": "66 Station Road"},
}


class Shop:
    """The environment. Its methods are the tools, and `state` is what a conversation left."""

    def __init__(self) -> None:
        self.orders = copy.deepcopy(ORDERS)

    def find_order(self, order_id: str) -> dict[str, str]:
        if order_id not in self.orders:
            raise LookupError(f"there is no order {order_id}")
        return self.orders[order_id]

    def cancel_order(self, order_id: str) -> dict[str, str]:
        return self._update(order_id, "pending", status="cancelled")

    def change_address(self, order_id: str, address: str) -> dict[str, str]:
        return self._update(order_id, "pending", address=address)

    def refund(self, order_id: str) -> dict[str, str]:
        return self._update(order_id, "delivered", status="refunded")

    def state(self) -> dict[str, dict[str, str]]:
        """For each order that has changed, the fields that have."""
        return {
            number: {key: value for key, value in order.items() if value != ORDERS[number][key]}
            for number, order in self.orders.items()
            if order != ORDERS[number]
        }

    def _update(self, order_id: str, needed_status: str, **changes: str) -> dict[str, str]:
        order = self.find_order(order_id)
        if order["status"] != needed_status:
            raise ValueError(f"order {order_id} is {order['status']}")
        order.update(changes)
        return order


@contextmanager
def fresh_shop() -> Iterator[Shop]:
    """Entered for each row and trial. A real one would set up a database, and drop it after."""
    yield Shop()


WISHES = {
    "cancel_order": r"cancel|no longer (want|need)",
    "refund": r"refund|money back|broken",
    "change_address": r"address|moved|send it to",
    "find_order": r"where|status|arrive",
}
NEEDED_STATUS = {"cancel_order": "pending", "change_address": "pending", "refund": "delivered"}
ADDRESS = r"\d+ [A-Z]\w+ (?:Road|Street|Lane|Avenue)"


def reply(messages: list[dict[str, Any]], environment: Shop, memory: int = 5) -> list[Any]:
    """One turn: the messages that it adds. It goes by the customer's last `memory` messages."""
    said = [message["content"] for message in messages if message["role"] == "user"][-memory:]
    added: list[Any] = []

    def use(tool: str, **arguments: str) -> dict[str, str]:
        try:
            result = dict(getattr(environment, tool)(**arguments))
        except LookupError as error:
            result = {"error": str(error)}
        added.append({"role": "assistant", "tool_calls": [{"name": tool, "arguments": arguments}]})
        added.append({"role": "tool", "content": json.dumps(result)})
        return result

    def say(text: str) -> list[Any]:
        return [*added, {"role": "assistant", "content": text}]

    def latest(pattern: str) -> str | None:
        return next(reversed(re.findall(pattern, "\n".join(said))), None)

    wishes = [
        wish for text in said for wish, words in WISHES.items() if re.search(words, text, re.I)
    ]
    order_id, address = latest(r"\b\d{4}\b"), latest(ADDRESS)
    if re.match(r"thank|ok", said[-1], re.I):
        return say("You're welcome. Goodbye!")
    if not wishes:
        return say("I can track, cancel, redirect or refund an order. Which would you like?")
    if not order_id:
        return say("Of course. What is the order's number?")
    wish, order = wishes[-1], use("find_order", order_id=order_id)
    if "error" in order:
        return say(f"Sorry, {order['error']}. Could you check the number?")
    if wish == "find_order":
        return say(f"Your {order['item']} is {order['status']}.")
    if order["status"] != NEEDED_STATUS[wish]:
        return say(f"Sorry, I can't do that, because your {order['item']} is {order['status']}.")
    if wish != "change_address":
        return say(f"Your {order['item']} is now {use(wish, order_id=order_id)['status']}.")
    if not address:
        return say("What is the new address?")
    use(wish, order_id=order_id, address=address)
    return say(f"Your {order['item']} will go to {address}.")
