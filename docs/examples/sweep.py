"""Search for the best SVM on scikit-learn's digits, on all cores. It needs scikit-learn.

    durable run docs/examples/sweep.py --name sweep

Kill it, and the same command carries on. If a candidate fails, fix the cause, and then
`durable retry sweep` runs only what failed or had not started.
"""

from functools import partial

from sklearn.datasets import load_digits
from sklearn.model_selection import ParameterGrid, cross_val_score, train_test_split
from sklearn.svm import SVC

import durable_parallel as dp
from durable_core import Context, Pickle, Retry
from durable_runtime import durable

GRID = {"C": [0.1, 1, 10, 100], "gamma": [0.0001, 0.001, 0.01]}


@durable
def handler(event: dict, ctx: Context) -> dict:
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images, labels, random_state=0)
    candidates = list(ParameterGrid(event.get("grid", GRID)))

    # Each candidate's scores, a NumPy array, are stored as soon as they are known.
    scores = dp.map_steps(
        ctx,
        partial(evaluate, x, y),
        candidates,
        name="search",
        workers=dp.Processes(),
        retry=Retry.never(),  # a bug would only fail again
        item_name=str,
    ).results()
    best = max(range(len(scores)), key=lambda index: scores[index].mean())

    # A fitted model is no plain value, so it is stored as a pickle, on request.
    model = ctx.step(lambda: SVC(**candidates[best]).fit(x, y), name="fit", serde=Pickle())
    return {
        "best": candidates[best],
        "cross_validated": round(scores[best].mean(), 3),
        "on_unseen_images": round(model.score(x_test, y_test), 3),
    }


def evaluate(x, y, parameters):
    return cross_val_score(SVC(**parameters), x, y, cv=3)
