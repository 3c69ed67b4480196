"""docs/examples/subscription.py, on the virtual clock."""

import logging
import runpy
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from durable_local import LocalRunner
from support import EXAMPLES

SOURCE = (EXAMPLES / "subscription.py").read_text(encoding="utf-8")
EVENT = {"customer": "ada"}


@pytest.fixture
def payments(caplog):
    """Returns the amounts that have been charged or refunded so far."""
    caplog.set_level(logging.INFO, "durable")

    def amounts(verb):
        lines = [line.split() for line in caplog.messages]
        return [Decimal(words[-1]) for words in lines if words[0] == verb]

    return amounts


@pytest.fixture
def deploy(tmp_path):
    """Returns a runner with this source, on the store that all runners of a test share."""

    def runner(source=SOURCE):
        file = tmp_path / "subscription.py"
        file.write_text(source, encoding="utf-8")
        return LocalRunner(runpy.run_path(str(file))["handler"], store=tmp_path / "runs.db")

    return runner


@pytest.mark.slow
def test_it_bills_monthly_for_three_years_and_takes_a_change_of_plan(deploy, payments):
    run = deploy().run(EVENT, name="ada")
    run.advance(timedelta(days=70))
    run.send("plan", "pro")
    run.resume()
    assert run.state == {"month": 3, "plan": "basic", "next_plan": "pro"}

    run.advance(timedelta(days=3 * 366))

    assert run.result == {"months": 36, "plan": "pro"}
    assert payments("Charged") == [9] * 3 + [29] * 33


def test_a_renewal_picks_up_new_code(deploy, payments):
    deploy().run(EVENT, name="ada")

    dearer = deploy(SOURCE.replace('"9.00"', '"10.00"'))
    dearer.open(EVENT, name="ada").advance(timedelta(days=35))

    assert payments("Charged") == [9, 10]


def first_of_month(months_ahead):
    today = datetime.now(UTC)
    years, month_index = divmod(today.month - 1 + months_ahead, 12)
    return datetime(today.year + years, month_index + 1, 1, tzinfo=UTC)


def test_a_cancellation_refunds_the_rest_of_the_month(deploy, payments):
    run = deploy().open({**EVENT, "began": first_of_month(2).isoformat()}, name="ada")
    middle_of_third_month = first_of_month(4) + (first_of_month(5) - first_of_month(4)) / 2
    run.advance(middle_of_third_month - datetime.now(UTC))

    run.cancel()
    run.advance(timedelta(days=90))

    assert run.error.error_type == "Cancelled"
    assert payments("Charged") == [9] * 3
    assert payments("Refunded") == [Decimal("4.50")]
