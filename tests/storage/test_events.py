"""TensorBoard's own readers, on a run folder."""

from pathlib import Path

import numpy as np
from folders import checkpoints_in, until
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator

import upslope
from upslope.storage.tensorboard_events import opening_events, scalars_event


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


def test_large_steps_and_numbers_and_any_name_are_read_back():
    step = 2**40
    scalars = {"huge": -1e300, "größe/" + "x" * 200: 3, "tiny": 1e-300}
    Path("events.out.tfevents.1").write_bytes(opening_events(0) + scalars_event(step, scalars))
    expected = zip(scalars, [-np.inf, 3, 0], strict=True)
    assert points_in(".") == {name: [(step, number)] for name, number in expected}
