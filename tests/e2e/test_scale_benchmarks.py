"""The benchmarks that start no containers have a runtime of their own, which has to keep up with the engine."""

from benchmarks import scale


def test_a_small_job_on_the_runtime_that_does_nothing_stores_every_row_once(tmp_path):
    scale.run_nothing(tmp_path, tasks=1, each=1)
    scale.check_stored(tmp_path / "out", trajectories=1)
