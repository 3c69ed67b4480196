"""The joblib backend, under real scikit-learn."""

import itertools
import multiprocessing
import os
import re
import signal
import threading
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pytest
from joblib import Parallel, delayed

import durable_local
from durable_local._cache.backend import internals
from durable_local._cache.session import Session
from durable_local._cache.table import CallStatus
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
            if os.stat("fits").st_size == 14:
                os.kill(int(os.environ["SEARCH_PID"]), 9)
                signal.pause()
            return super().fit(X, y)

    def search(model, count):
        grid = {"C": list(range(1, count + 1))}
        found = GridSearchCV(model, grid, cv=3, refit=False).fit(*load_iris(return_X_y=True))
        return found.cv_results_["mean_test_score"].tolist()

    durable_local.register_joblib()
    os.environ["SEARCH_PID"] = str(os.getpid())
    for count in (4, 6):
        # This count means one worker. With n_jobs=1, a search would fit in this process.
        one = -joblib.cpu_count()
        with joblib.parallel_config(backend="durable", n_jobs=one, ignore=["fits", "SEARCH_PID"]):
            scores = search(Counted(random_state=0), count)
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


@pytest.mark.slow
def test_other_uses_of_scikit_learn_give_their_usual_results_and_are_reused(capsys):
    from scipy.stats import uniform
    from sklearn.datasets import load_iris
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.model_selection import RandomizedSearchCV, cross_val_score
    from sklearn.svm import SVC

    def results():
        frame, labels = load_iris(return_X_y=True, as_frame=True)
        model = SVC(random_state=0)
        search = RandomizedSearchCV(model, {"C": uniform(1, 9)}, n_iter=2, cv=2, random_state=0)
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
    said = capsys.readouterr().err
    assert re.findall(r"reused (\d) of (\d)", said) == [(n, n) for n in "424"], said


def nested(tally, n):
    tally(n)
    return sum(Parallel(2)(delayed(abs)(number) for number in range(n)))


@pytest.mark.slow
@pytest.mark.parametrize("return_as", ["list", "generator", "generator_unordered"])
def test_generators_batches_nesting_and_equal_tasks(tally, return_as):
    for _ in range(2):
        with durable(ignore=[tally.path]), Parallel(return_as=return_as, batch_size=3) as parallel:
            for _ in range(2):
                found = parallel(delayed(nested)(tally, n) for n in range(20))
                assert sorted(found) == [sum(range(n)) for n in range(20)]
    assert set(tally.counts.values()) == {2}


@pytest.mark.slow
def test_an_endless_generator_can_be_left_and_two_can_be_read_in_turn():
    with durable():
        first = Parallel(return_as="generator")(delayed(abs)(n) for n in range(30))
        second = Parallel(return_as="generator")(delayed(str)(n) for n in range(30))
        assert list(zip(first, second, strict=True)) == [(n, str(n)) for n in range(30)]
        endless = Parallel(return_as="generator")(delayed(abs)(n) for n in itertools.count())
        assert next(endless) == 0
        with pytest.warns(UserWarning, match="tasks"):
            endless.close()


@pytest.mark.slow
def test_an_error_is_raised_as_itself_and_the_next_call_works():
    with durable(), Parallel() as parallel:
        with pytest.raises(np.linalg.LinAlgError):
            parallel(delayed(np.linalg.inv)(np.eye(2) * n) for n in (1, 0, 2))
        with pytest.raises(Exception, match="cannot be sent"):
            parallel([delayed(id)(threading.Lock())])
        assert parallel([delayed(abs)(-1)]) == [1]


def run(fn, *arguments, **options):
    """Return the result of one task, in a block of its own."""
    with durable(**options):
        [result] = Parallel()([delayed(fn)(*arguments)])
    return result


def was_reused(capsys):
    """Return whether the last call has reused its one result."""
    return re.findall(r"reused (\d+) of", capsys.readouterr().err)[-1] == "1"


def set_precision(path):
    import decimal

    decimal.getcontext().prec = int(Path(path).read_text())


def third(n):
    import decimal

    return str(decimal.Decimal(n) / 3)


@pytest.mark.slow
def test_an_initializer_counts_with_its_arguments_and_the_files_that_it_reads(capsys):
    def thirds(path):
        with durable(n_jobs=1):
            parallel = Parallel(initializer=set_precision, initargs=(path,))
            return parallel(delayed(third)(n) for n in (1, 2))

    Path("two").write_text("2")
    Path("three").write_text("3")
    assert thirds("two") == ["0.33", "0.67"]
    assert thirds("two") == ["0.33", "0.67"]
    assert "reused 2 of 2" in capsys.readouterr().err
    assert thirds("three") == ["0.333", "0.667"]
    Path("two").write_text("1")
    assert thirds("two") == ["0.3", "0.7"]
    assert run(third, 1, n_jobs=1) == third(1)


@pytest.mark.parametrize(
    "option",
    [
        {"idle_worker_timeout": 5},
        {"temp_folder": "arrays"},
        {"mmap_mode": "r+"},
        {"max_nbytes": 1},
        {"initializer": 3},
        {"initargs": 3},
        {"inner_max_num_threads": 0},
        {"max_age": "soon"},
        {"ignore": 3},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(option):
    [name] = option
    with pytest.raises((TypeError, ValueError), match=name):
        run(abs, 1, **option)
    with pytest.raises((TypeError, ValueError), match=name):
        Parallel(2, backend="durable", **option)([delayed(abs)(1)])


def test_a_timeout_belongs_to_parallel_and_stops_the_task():
    with pytest.raises(TypeError, match="timeout"):
        durable(timeout=1)
    with pytest.raises(multiprocessing.TimeoutError):
        Parallel(2, backend="durable", timeout=0.05)([delayed(signal.pause)()])


def test_parallel_takes_the_store_too(capsys):
    Parallel(2, backend="durable", store="other.db")([delayed(abs)(-1)])
    run(abs, -1, store="other.db")
    assert was_reused(capsys)
    run(abs, -1)
    assert not was_reused(capsys)


@pytest.mark.slow
def test_inner_max_num_threads_outranks_the_environment(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert run(os.getenv, "OMP_NUM_THREADS", inner_max_num_threads=3) == "3"


@pytest.mark.slow
def test_one_configured_job_is_reported_as_one_and_is_cached(capsys):
    with durable(n_jobs=1):
        assert joblib.effective_n_jobs(None) == 1
    run(abs, -1, n_jobs=1)
    run(abs, -1, n_jobs=1)
    assert was_reused(capsys)


@pytest.mark.parametrize("options", [{"n_jobs": 1}, {"n_jobs": 2, "require": "sharedmem"}])
def test_tasks_that_may_rely_on_this_process_run_in_it(options):
    appended = []
    with durable():
        Parallel(**options)(delayed(appended.append)(n) for n in range(3))
    assert sorted(appended) == [0, 1, 2]


def put(queue, value):
    queue.put(value)


@pytest.mark.slow
def test_a_task_that_uses_a_manager_runs_every_time(capsys):
    with multiprocessing.get_context("spawn").Manager() as manager:
        queue = manager.Queue()
        for _ in range(3):
            run(put, queue, 1, n_jobs=1)
        assert queue.qsize() == 3
    assert "will not be reused" in capsys.readouterr().err


def nested_by_name():
    return Parallel(2, backend="durable")(delayed(abs)(n) for n in (-1, -2))


@pytest.mark.slow
def test_a_worker_knows_the_backend_by_name():
    assert run(nested_by_name) == [1, 2]


def test_a_worker_does_not_import_the_callers_side():
    names = run(eval, "list(__import__('sys').modules)")
    assert "durable_local._cache.backend.worker" in names
    assert "durable_local._cache.session" not in names


@pytest.mark.slow
def test_each_function_has_warm_workers_of_its_own():
    first = run(lambda _: os.getpid(), 1, n_jobs=1)
    assert run(os.getpid, n_jobs=1) != first
    assert run(lambda _: os.getpid(), 2, n_jobs=1) == first


def labelled(value, label):
    return value


@pytest.mark.slow
def test_ignore_takes_the_names_of_a_tasks_parameters(capsys):
    run(labelled, 1, "first", ignore=["label"])
    run(labelled, 1, "second", ignore=["label"])
    assert was_reused(capsys)
    assert run(labelled, 2, "second", ignore=["label"]) == 2


def test_an_inputs_function_is_given_the_tasks_arguments(capsys):
    call = partial(run, labelled, 1, "notes", inputs=lambda value, label: [label])
    Path("notes").write_text("old")
    call()
    call()
    assert was_reused(capsys)
    Path("notes").write_text("newer")
    call()
    assert not was_reused(capsys)


def test_a_result_older_than_max_age_is_computed_again(capsys):
    run(abs, -1)
    run(abs, -1, max_age=3600)
    assert was_reused(capsys)
    run(abs, -1, max_age=1e-6)
    assert not was_reused(capsys)


def throw(error):
    raise error


@pytest.mark.slow
def test_the_session_hears_how_the_call_has_ended(monkeypatch):
    statuses = []
    close = Session.close

    def recording_close(session, status):
        statuses.append(status)
        close(session, status)

    monkeypatch.setattr(Session, "close", recording_close)
    run(abs, 1)
    with pytest.raises(KeyError):
        run(throw, KeyError())
    with pytest.raises(KeyboardInterrupt):
        run(throw, KeyboardInterrupt())
    assert statuses == [CallStatus.FINISHED, CallStatus.RAISED, CallStatus.INTERRUPTED]


class StopsAtOnce:
    max_propagation_depth = None

    def setup(self, estimator, context):
        pass

    def teardown(self, estimator, context):
        pass

    def on_fit_task_begin(self, estimator, context):
        pass

    def on_fit_task_end(self, estimator, context):
        return True


def iterations(estimator, features, labels):
    return estimator.n_iter_


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_callback_that_stops_fits_counts():
    from sklearn.callback.tests._utils import MaxIterEstimator
    from sklearn.datasets import load_iris
    from sklearn.model_selection import GridSearchCV

    def scores(backend, *callbacks):
        search = GridSearchCV(MaxIterEstimator(), {"max_iter": [7]}, scoring=iterations, cv=2)
        search.set_callbacks(*callbacks)
        with joblib.parallel_config(backend=backend, n_jobs=2):
            search.fit(*load_iris(return_X_y=True))
        return search.cv_results_["mean_test_score"].tolist()

    stopped = scores("durable", StopsAtOnce())
    assert stopped == scores("sequential", StopsAtOnce())
    assert scores("durable") == scores("sequential")
    assert scores("durable") != stopped


def test_joblib_still_has_the_private_names_that_we_use():
    with Parallel(1) as parallel:
        assert internals.is_in_with_block(parallel)
    assert not internals.is_in_with_block(parallel)
    call = delayed(abs)(-1)
    assert internals.calls_in(joblib.parallel.BatchedCalls([call], None)) == [call]
    assert internals.FallbackToBackend("other").backend == "other"
    assert callable(internals.AutoBatchingMixin.reset_batch_stats)
    with durable(n_jobs=3) as configuration:
        assert internals.get_active_backend() == (configuration["backend"], 3)


def test_scikit_learn_still_has_the_private_names_that_we_use():
    from sklearn.linear_model import LogisticRegression
    from sklearn.utils import parallel

    wrapper, _, _ = parallel.delayed(abs)(-1)
    wrapper.with_config_and_warning_filters({"assume_finite": True}, [])
    assert internals.unwrap_scikit_learn(wrapper) == (abs, {"assume_finite": True})
    callback = StopsAtOnce()
    context = LogisticRegression().set_callbacks(callback)._init_callback_context()  # noqa: SLF001
    assert internals.callbacks_of(context) == [callback]
