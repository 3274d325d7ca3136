"""Stores the calls that `on_update` makes of the envs, and any policies that the envs hold."""

from typing import Any

from upslope.algorithm.state import StoredCall
from upslope.backends import make_trunk
from upslope.envs.calls import MethodCall
from upslope.envs.state.serialization import Reader, UnwritableError, Writer, with_agents
from upslope.policy.file import StoredAgent, rebuild
from upslope.policy.model import Agent


def store_call(call: MethodCall) -> StoredCall:
    """Write a call as JSON and arrays, if its arguments are plain data or policies."""
    writer = Writer(name_by_id={}, classes={}, secrets={})
    try:
        written = writer.write(tuple(call), call.name, contents_only=False)
    except UnwritableError:
        written = None
    return StoredCall(written, writer.bytes_written)


def read_call(written: Any, run_agent: Agent) -> MethodCall:
    """Undo `store_call`."""
    return MethodCall(*Reader(objects={}, classes={}).read(with_policies(written, run_agent)))


def with_policies(written: Any, run_agent: Agent) -> Any:
    """Build the policies in some stored values. One with a user's network gets the run's own."""

    def build(stored: StoredAgent) -> Agent:
        has_own_network = stored.description["own_network"]
        return rebuild(stored, run_agent.make_network if has_own_network else None, make_trunk)

    return with_agents(written, build)
