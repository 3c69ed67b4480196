import pytest

from durable_core import DirectoryBlobs, Json, Offload, ServiceError
from support import run, runner_for

LARGE = "x" * 5_000_000


def storing(value, serde):
    def body(ctx):
        stored = ctx.step(lambda: value, serde=serde, name="make")
        ctx.wait(1)
        return stored == value

    return body


def test_small_values_stay_inline(tmp_path):
    finished = run(storing([1], Offload(DirectoryBlobs(tmp_path), Json(list[int]))))
    assert (finished.result, finished.operation("make").payload) == (True, "[1]")
    assert not list(tmp_path.iterdir())


def test_equal_large_values_share_a_blob_that_is_named_by_its_hash(tmp_path):
    for _ in range(2):
        finished = run(storing(LARGE, Offload(DirectoryBlobs(tmp_path))))
        (blob,) = tmp_path.iterdir()
        assert (finished.result, finished.operation("make").payload[-64:]) == (True, blob.name)


@pytest.mark.parametrize(
    ("damage", "reason"),
    [(lambda blob: blob.unlink(), "is missing"), (lambda blob: blob.write_text("1"), "altered")],
)
def test_a_damaged_blob_fails_the_execution_at_once(tmp_path, damage, reason):
    waiting = runner_for(storing(LARGE, Offload(DirectoryBlobs(tmp_path)))).start()
    damage(next(tmp_path.iterdir()))
    assert waiting.resume().error.message.startswith("make cannot read its result")
    assert (reason in waiting.error.message, waiting.invocations) == (True, 2)


def test_a_passing_fault_retries_the_invocation_and_spends_no_attempt(tmp_path, tally):
    class Flaky(DirectoryBlobs):
        def put(self, key, data):
            if tally() == 1:
                raise ServiceError("busy")
            super().put(key, data)

    finished = run(storing(LARGE, Offload(Flaky(tmp_path))))
    assert (finished.result, finished.operation("make").attempts) == (True, 1)


def test_a_folder_that_cannot_be_made_is_not_retried(tmp_path):
    (tmp_path / "file").touch()
    finished = run(storing(LARGE, Offload(DirectoryBlobs(tmp_path / "file"))))
    assert (finished.status, finished.invocations) == ("FAILED", 1)
