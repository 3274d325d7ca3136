"""`upslope export`: writes a policy as an ONNX file."""

import argparse
from pathlib import Path

from upslope.cli.parsing import add_policy, output_file
from upslope.cli.terminal import Outcome
from upslope.extras import require_extra
from upslope.files import absolute, make_parent, replace_file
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
    """Write the ONNX file, and list its inputs and outputs."""
    file = policy_file(Path(arguments.path).expanduser())
    require_extra("onnx", "Exporting")

    from upslope.backends.torch.export import onnx_model, signature
    from upslope.run.warm_start import load_agent

    agent = load_agent(file, arguments.network)
    model = onnx_model(agent, masked=not arguments.no_mask)
    wrappers = list(agent.origin.wrappers)
    if wrappers:  # The file gets their names alone, since their paths are this computer's.
        names = ", ".join(wrapper.rpartition(":")[2] for wrapper in wrappers)
        model.metadata_props.add(key="wrappers", value=names)
    replace_file(make_parent(absolute(arguments.onnx)), model.SerializeToString())

    tensors = signature(model)
    lines = [f"Wrote {arguments.onnx}"]
    for name, type_and_shape in tensors["inputs"].items():
        lines.append(f"  input {name}: {type_and_shape}")
    for name, type_and_shape in tensors["outputs"].items():
        lines.append(f"  output {name}: {type_and_shape}")
    if wrappers:
        lines.append(
            f"Its inputs and outputs are those of the env wrapped in {', '.join(wrappers)}. The "
            "wrappers are not in the file, so apply them wherever it acts."
        )
    result = {"path": str(arguments.onnx), **tensors, "wrappers": wrappers}
    return Outcome(result, "\n".join(lines))
