"""TensorBoard's own readers, on a run folder."""

import numpy as np
from folders import checkpoints_in, until
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import upslope


def points_in(folder):
    reader = event_accumulator.EventAccumulator(folder).Reload()
    return {
        tag: [(point.step, point.value) for point in reader.Scalars(tag)]
        for tag in reader.Tags()["scalars"]
    }


def points_of(rows):
    return {
        name: [(row["step"], np.float32(row[name])) for row in rows if row[name] is not None]
        for name in rows[0]
        if name != "step"
    }


def test_each_number_in_each_row_is_a_point():
    rows = upslope.train("Pendulum-v1", steps=6000, eval_every=4000, out="run").metrics
    assert rows[0]["return"] is None
    assert points_in("run") == points_of(rows)


def test_a_resume_drops_the_points_beyond_its_checkpoint():
    upslope.train("CartPole-v1", steps=9000, out="run", on_update=until(2000))
    upslope.resume("run", on_update=until(7000))
    for path in checkpoints_in("run")[2:]:
        path.unlink()
    rows = upslope.resume("run").metrics
    assert points_in("run") == points_of(rows)
    served = plugin_event_accumulator.EventAccumulator("run").Reload().Tensors("return")
    assert [point.step for point in served] == [row["step"] for row in rows]
