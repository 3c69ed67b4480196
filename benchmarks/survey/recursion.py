"""A cached function that calls itself. It sums a range by halves, so it makes 2n - 1 calls."""

import durable_local
from benchmarks.survey.echoing import joblib_memory


@durable_local.cached(progress=False)
def total(start, stop):
    if stop - start == 1:
        return start
    middle = (start + stop) // 2
    return total(start, middle) + total(middle, stop)


def with_cached(size, stopwatch):
    with stopwatch:
        result = total(0, size)
    assert result == sum(range(size))


def with_memory(size, stopwatch):
    @joblib_memory().cache
    def total(start, stop):
        if stop - start == 1:
            return start
        middle = (start + stop) // 2
        return total(start, middle) + total(middle, stop)

    with stopwatch:
        result = total(0, size)
    assert result == sum(range(size))
