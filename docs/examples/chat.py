"""A chat with a pydantic-ai agent, which takes messages at any time and survives a kill.

    durable run docs/examples/chat.py:handler --name chat
    durable send chat messages 'How warm is it in Oslo?'
    durable send chat messages bye
    durable resume chat

It needs pydantic-ai-slim. Its model is that library's test model, so it needs no key. Each request
to the model and each call of a tool is a step, so neither is made again once it has answered.
"""

from contextvars import ContextVar

from pydantic_ai import Agent
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    JournalCallableOperationBackend,
    RoleBasedOperationConfig,
    is_non_retryable,
)
from pydantic_ai.models.test import TestModel

import durable_parallel as dp
from durable_core import CallbackTimeoutError, Retry
from durable_runtime import durable

# The adapter.

current: ContextVar[dp.AsyncContext | None] = ContextVar("current", default=None)


class Steps(JournalCallableOperationBackend):
    async def execute(self, *, name, body, config, **_):
        # The framework catches its own errors, to ask the model again or to try another.
        return await current.get().step(body, name=name, retry=config, raises=Exception)


class Durable(BaseDurabilityCapability):
    engine_spec = DurabilityEngineSpec(
        engine_name="durable",
        durable_unit_noun="step",
        durable_container_noun="handler",
        codec=JSON_CODEC,
    )
    retry = Retry(on=lambda error: not is_non_retryable(error))

    @property
    def in_durable_context(self):
        return current.get() is not None and not self.in_durable_unit

    def get_durable_operation_backend(self):
        roles = dict.fromkeys(("model", "event", "capability", "tool"), self.retry)
        return Steps(
            agent_name=self.name,
            default_model_id=self.default_model_id,
            config=RoleBasedOperationConfig(**roles),
        )


async def run_durably(ctx, agent, prompt, **options):
    token = current.set(ctx)
    try:
        return await agent.run(prompt, **options)
    finally:
        current.reset(token)


# The program.


def temperature(city: str) -> int:
    """The temperature in a city, in degrees Celsius."""
    return 10 + len(city)


agent = Agent(TestModel(), name="weather", tools=[temperature], capabilities=[Durable()])


@durable
async def handler(event, ctx):
    inbox, history, answers = await ctx.inbox("messages"), [], []
    while True:
        try:
            message = await inbox.receive(timeout=24 * 3600)
        except CallbackTimeoutError:
            return answers
        if message == "bye":
            return answers
        result = await run_durably(ctx, agent, message, message_history=history)
        history = result.all_messages()
        answers.append(result.output)
