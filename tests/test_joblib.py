"""The joblib backend, under real scikit-learn."""

import itertools
import re
import signal
import threading
from functools import partial

import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed

import durable_local
from support.processes import python, write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
durable = partial(joblib.parallel_config, backend="durable", n_jobs=2)
durable_local.register_joblib()

SEARCH = """
    import os, signal
    import joblib, durable_local
    from sklearn.datasets import load_iris
    from sklearn.model_selection import GridSearchCV
    from sklearn.svm import SVC

    class Counted(SVC):
        def fit(self, X, y):
            with open("fits", "a") as log:
                log.write(f"{self.C}\\n")
            if os.stat("fit" + os.name[2]).st_size == 14:
                os.kill(os.getppid(), 9)
                signal.pause()
            return super().fit(X, y)

    def search(model, count):
        grid = {"C": list(range(1, count + 1))}
        found = GridSearchCV(model, grid, cv=3, refit=False).fit(*load_iris(return_X_y=True))
        return found.cv_results_["mean_test_score"].tolist()

    durable_local.register_joblib()
    for count in (4, 6):
        with joblib.parallel_config(backend="durable", n_jobs=1):
            scores = search(Counted(), count)
        with joblib.parallel_config(backend="loky", n_jobs=2):
            print(scores == search(SVC(), count), len(open("fits").read().split()))
"""


@pytest.mark.slow
def test_a_search_that_was_killed_fits_only_what_was_left_and_a_wider_one_only_what_is_new(
    tmp_path,
):
    file = write(tmp_path / "search.py", SEARCH)
    assert python(file).returncode == -signal.SIGKILL
    done = python(file)
    assert done.stdout == "True 13\nTrue 19\n", done.stderr


def test_other_uses_of_scikit_learn_give_their_usual_results_and_are_reused(capsys):
    from scipy.stats import uniform
    from sklearn.datasets import load_iris
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import RandomizedSearchCV, cross_val_score
    from sklearn.svm import SVC

    def results():
        frame, labels = load_iris(return_X_y=True, as_frame=True)
        search = RandomizedSearchCV(SVC(), {"C": uniform(1, 9)}, n_iter=2, cv=2, random_state=0)
        forest = RandomForestClassifier(4, random_state=0)
        return [
            search.fit(frame, labels).cv_results_["mean_test_score"].tolist(),
            cross_val_score(forest, frame, labels, cv=2).tolist(),
            forest.fit(frame, labels).predict_proba(frame).tolist(),
        ]

    expected = results()
    for _ in range(2):
        capsys.readouterr()
        with durable():
            assert results() == expected
    assert re.findall(r"reused (\d) of (\d)", capsys.readouterr().err) == [(n, n) for n in "424"]


def nested(tally, n):
    tally(n)
    return sum(Parallel(2)(delayed(abs)(each) for each in range(n)))


@pytest.mark.parametrize("return_as", ["list", "generator", "generator_unordered"])
def test_generators_batches_nesting_and_equal_tasks(tally, return_as):
    for _ in range(2):
        with durable(), Parallel(return_as=return_as, batch_size=3) as parallel:
            for _ in range(2):
                found = parallel(delayed(nested)(tally, n) for n in range(20))
                assert sorted(found) == [sum(range(n)) for n in range(20)]
    assert set(tally.counts.values()) == {2}


def test_an_endless_generator_can_be_left_and_two_can_be_read_in_turn():
    with durable():
        first = Parallel(return_as="generator")(delayed(abs)(n) for n in range(30))
        second = Parallel(return_as="generator")(delayed(str)(n) for n in range(30))
        assert list(zip(first, second, strict=True)) == [(n, str(n)) for n in range(30)]
        endless = Parallel(return_as="generator")(delayed(abs)(n) for n in itertools.count())
        assert next(endless) == 0
        with pytest.warns(UserWarning, match="tasks"):
            endless.close()


def test_an_error_is_raised_as_itself_and_the_next_call_works():
    with durable(), Parallel() as parallel:
        with pytest.raises(np.linalg.LinAlgError):
            parallel(delayed(np.linalg.inv)(np.eye(2) * n) for n in (1, 0, 2))
        with pytest.raises(Exception, match="cannot be sent"):
            parallel([delayed(id)(threading.Lock())])
        assert parallel([delayed(abs)(-1)]) == [1]
