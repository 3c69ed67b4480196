"""Bill a customer every month for three years, with one execution for each month.

    durable run docs/examples/subscription.py --name ada --input '{"customer": "ada"}'
    durable send ada plan pro
    durable advance ada 1100d

Or, in place of the last command, end it early with a refund: durable cancel ada
"""

import calendar
from dataclasses import dataclass, replace
from datetime import datetime
from decimal import Decimal
from functools import partial

from durable_core import CallbackTimeoutError, Cancelled, Context, StepInfo, replay_safe
from durable_runtime import durable

PRICES = {"basic": Decimal("9.00"), "pro": Decimal("29.00")}
MONTHS = 36


@dataclass
class Subscription:
    customer: str
    plan: str = "basic"
    began: datetime | None = None
    """When the first month begins. A later moment gives a free trial, and the default is now."""
    months_billed: int = 0


@durable(cancellable=True)
def handler(subscription: Subscription, ctx: Context) -> dict:
    began = subscription.began or replay_safe.now(ctx)
    month = subscription.months_billed + 1
    month_begins = add_months(began, month - 1)
    month_ends = add_months(began, month)
    ctx.wait_until(month_begins, name="month begins")

    price = PRICES[subscription.plan]
    ctx.step(partial(charge, subscription.customer, price), name="charge")
    try:
        next_plan = take_changes_of_plan(ctx, subscription.plan, month, month_ends)
    except Cancelled:
        # After Cancelled, operations work as usual. Raising it again ends the run as cancelled.
        time_left = month_ends - replay_safe.now(ctx)
        unused_share = max(0, time_left / (month_ends - month_begins))
        amount = round(price * Decimal(unused_share), 2)
        ctx.step(partial(refund, subscription.customer, amount), name="refund")
        raise

    if month == MONTHS:
        return {"months": month, "plan": subscription.plan}
    # The next month gets an empty history and a new timeout, and runs the newest code.
    ctx.continue_as_new(replace(subscription, plan=next_plan, began=began, months_billed=month))


def take_changes_of_plan(ctx: Context, plan: str, month: int, month_ends: datetime) -> str:
    """Receive messages until the month ends, and return the plan for the next one."""
    changes = ctx.inbox("plan")
    next_plan = plan
    while True:
        ctx.set_state({"month": month, "plan": plan, "next_plan": next_plan})
        time_left = month_ends - replay_safe.now(ctx)
        if time_left.total_seconds() <= 0:
            return next_plan
        try:
            wanted = changes.receive(timeout=time_left)
        except CallbackTimeoutError:
            return next_plan
        if wanted in PRICES:
            next_plan = wanted
        else:
            ctx.logger.warning("There is no plan named %r", wanted)


def add_months(moment: datetime, months: int) -> datetime:
    """Return the same day so many months later, or the last day of a month that is shorter."""
    years, month_index = divmod(moment.month - 1 + months, 12)
    year = moment.year + years
    month = month_index + 1
    _, days_in_month = calendar.monthrange(year, month)
    return moment.replace(year=year, month=month, day=min(moment.day, days_in_month))


# These two stand in for calls to a payment provider, which would be given `info.idempotency_key`.


def charge(customer: str, amount: Decimal, info: StepInfo) -> None:
    info.logger.info("Charged %s %s", customer, amount)


def refund(customer: str, amount: Decimal, info: StepInfo) -> None:
    info.logger.info("Refunded %s %s", customer, amount)
