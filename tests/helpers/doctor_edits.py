"""Offers edits for a text, with no script run."""

from pathlib import Path

from upslope.doctor.analysis.trace import Op
from upslope.doctor.candidates import make_candidates
from upslope.doctor.locations import NotebookScript, Sources
from upslope.doctor.rules.rule import Fault
from upslope.doctor.supervisor.notebook import read_notebook


def offered(content, make_edits, name="train.py", rule="broadcast", evidence=None):
    """Return the patches for a file. `make_edits` gets a function from a line to its site."""
    here = Path.cwd()
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    script, sources = here / name, Sources(here, here, Path())
    if name.endswith(".ipynb"):
        notebook, script = read_notebook(script), here / f"{name}.py"
        script.write_text(notebook.code)
        sources = Sources(here, here, Path(), NotebookScript(script, notebook, name))
    edits = make_edits(lambda line: (str(script), line))
    fault = Fault("", "", evidence or {}, [(str(script), 6)], edits=[edits])
    patches, errors = make_candidates(rule, fault, sources)
    assert errors == []
    return patches


def edited(content, make_edits, **more):
    [after] = offered(content, make_edits, **more)[0].contents.values()
    return after if isinstance(content, bytes) else after.decode()


def op(name, site, span=None, inputs=0, shape=(), made=None):
    parents = [op("source", site, shape=shape) for _ in range(inputs)]
    return Op(0, name, parents, site, shape, True, span=span, module_site=made)
