"""`upslope export`."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from upslope.cli.parsing import add_policy, output_file
from upslope.cli.terminal import Outcome
from upslope.errors import InputError
from upslope.files import fixed, make_parent, replace_file
from upslope.storage.folder import policy_file

SUMMARY = "Write a policy as one ONNX file, from raw observations to env actions."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_policy(parser)
    parser.add_argument(
        "--onnx", required=True, metavar="FILE", type=output_file(".onnx"), help="What to write."
    )
    parser.add_argument(
        "--no-mask",
        action="store_true",
        help="Leave out the optional mask input, for a runtime that has no optional types.",
    )


def run(arguments: argparse.Namespace) -> Outcome:
    file = policy_file(Path(arguments.path).expanduser())
    if find_spec("onnxscript") is None:
        raise InputError(
            "Exporting needs the onnx and onnxscript packages. Install them with: "
            "pip install onnx onnxscript, or in a clone, pip install '.[onnx]'"
        )

    from upslope.backends.torch.export import onnx_model, signature
    from upslope.run.warm_start import load_agent

    model = onnx_model(load_agent(file, arguments.network), masked=not arguments.no_mask)
    replace_file(make_parent(fixed(arguments.onnx)), model.SerializeToString())
    ends = signature(model)
    lines = [f"  {role[:-1]} {name}: {kind}" for role in ends for name, kind in ends[role].items()]
    return Outcome(
        {"path": str(arguments.onnx), **ends}, "\n".join([f"Wrote {arguments.onnx}", *lines])
    )
