"""The names needed by a function that runs groups of items in a worker."""

from durable_parallel._branches.groups import Group
from durable_parallel._workers.scikit_learn import (
    SklearnConfig,
    follow_sklearn_config,
    read_sklearn_config,
)

__all__ = ["Group", "SklearnConfig", "follow_sklearn_config", "read_sklearn_config"]
