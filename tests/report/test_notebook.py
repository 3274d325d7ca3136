"""The example notebook, in a real kernel."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

import upslope


def test_the_example_shows_its_progress_its_curve_and_its_film():
    notebook = nbformat.read(Path(__file__).parents[2] / "examples/notebook.ipynb", 4)
    NotebookClient(notebook, timeout=200).execute()
    training, scoring, filming = (cell.outputs for cell in notebook.cells if "outputs" in cell)

    bar, curve = (output.data["text/html"] for output in training if "data" in output)
    assert "/60,000 steps" in bar
    assert '<progress value="60' in bar
    assert curve.count("<polyline") == 1
    assert float(scoring[0].text.split()[0]) > 300
    assert filming[-1].data["image/gif"].startswith("R0lGOD")


def test_outside_a_notebook_training_prints_nothing(capsys):
    import IPython  # noqa: F401  Having it loaded does not make a notebook.

    run = upslope.train("Pendulum-v1", steps=1, backend="autograd")
    assert capsys.readouterr() == ("", "")
    assert "No episode has ended yet" in run._repr_html_()
