"""The work that every contender is given."""

import time


def square(seconds, number):
    """Spend that much CPU time in Python. Counting loops would follow the machine's moods."""
    end = time.thread_time() + seconds
    while seconds and time.thread_time() < end:
        sum(n * n for n in range(500))
    return number * number


async def sleep_and_square(seconds, number):
    if seconds:
        import asyncio  # here, so that no other workload pays for it

        await asyncio.sleep(seconds)
    return number * number


def checksum(count):
    return sum(number * number for number in range(count))
