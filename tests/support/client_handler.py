"""A handler for tests of the clients. Its event says what it does."""

from durable_core import DirectoryBlobs, Offload
from durable_runtime import durable


def take_one(ctx):
    return ctx.inbox("chat").receive()


@durable
def handler(event, ctx):
    match event["do"]:
        case "echo":
            return event["value"]
        case "fail":
            raise KeyError("no such order")
        case "large":
            # Escaping it a second time makes it too large for Lambda's response.
            return '"' * event["size"]
        case "blob":
            serde = Offload(DirectoryBlobs(event["folder"]))
            return ctx.step(lambda: "x" * event["size"], serde=serde)
        case "approve":
            ctx.set_state({"stage": "new"})
            ctx.run_in_child_context(lambda child: child.set_state({"stage": "waiting"}))
            return ctx.wait_for_callback(len, name="approval")
        case "chat":
            inbox = ctx.inbox("chat")
            return list(iter(inbox.receive, "bye"))
        case "two inboxes":
            inboxes = [ctx.inbox("chat"), ctx.inbox("other")]
            return [inbox.receive() for inbox in inboxes]
        case "recurse":
            first = ctx.run_in_child_context(take_one)
            return [first, ctx.recurse({"do": "chat"})]
        case "recurse and approve":
            return ctx.recurse({"do": "approve"})
