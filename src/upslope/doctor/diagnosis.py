"""Runs the rules on a script's traces, ranks what they find, and gives the verdict."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from upslope.doctor.analysis import dynamics
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import Trace
from upslope.doctor.locations import Sources
from upslope.doctor.report import Finding, Report, Verdict
from upslope.doctor.rules import RULES
from upslope.doctor.rules.audited import UNFITTED, fitted
from upslope.doctor.rules.rule import Fault, Skip

_MAX_LEARNERS = 2
"""Workers run the same code, so the rules read only the busiest."""


@np.errstate(all="ignore")
def diagnose(traces: list[Trace], sources: Sources) -> Report:
    threads: list[Facts] = []
    threads += (Facts(trace, threads) for trace in traces)
    active = [each for each in threads if each.trace.env_steps and each.trace.ops]
    active.sort(key=lambda each: (-len(each.trace.backwards), -len(each.trace.env_steps)))
    learners = [each for each in active if each.trace.backwards][:_MAX_LEARNERS] or active[:1]
    observed = {
        "env_steps": sum(len(each.steps) for each in active or threads),
        "backward_passes": sum(len(trace.backwards) for trace in traces),
        "updates": sum(
            len({each.version(r.time) for r in each.updates}) for each in active if each.trace.moves
        ),
    }
    reason = _not_a_patient(learners, traces)
    if reason:
        return Report("inconclusive", reason, observed=observed)

    faults: dict[str, Fault] = {}
    verified, not_checked, failed = {}, {}, False
    for name, rule in RULES.items():
        try:
            results = [next(rule.check(facts), None) for facts in learners]
        except Exception as error:  # Scripts are endless in variety. The other rules still count.
            results, failed = [Skip(f"the doctor itself failed: {error!r}")], True
        found = [each for each in results if isinstance(each, Fault)]
        if found:
            faults[name] = found[0]
        elif isinstance(results[0], Skip) and None not in results:
            not_checked[name] = results[0].why
        elif not any(facts.batches for facts in learners):
            not_checked[name] = "no log-probability of an action was found in any loss"
        else:
            verified[name] = rule.verified
    errors = any(fault.severity == "error" for fault in faults.values())
    for name in [name for name, fault in faults.items() if errors and fault.last_resort]:
        del faults[name]
        not_checked[name] = UNFITTED.why
    findings = [
        Finding(
            name,
            fault.severity,
            fault.message,
            fault.measured,
            fault.evidence,
            RULES[name].why,
            fault.fix or RULES[name].fix,
            sources.place(fault.sites, fault.around),
            cause,
        )
        for name, fault, cause in _ranked(faults)
    ]
    if failed:
        reason = None if faults else "Some of the doctor's own checks failed on this script."
        recovered = {}
    else:
        patient = next(filter(fitted, learners), learners[0])
        reason, recovered = None if faults else _doubt(patient, observed), _recovered(patient)
    verdict: Verdict = "faulty" if faults else "inconclusive" if reason else "healthy"
    return Report(verdict, reason, findings, verified, not_checked, recovered, observed)


def _ranked(faults: dict[str, Fault]) -> Iterator[tuple[str, Fault, str | None]]:
    """Each cause, followed by its consequences."""
    causes: dict[str, str | None] = {}
    for name, fault in faults.items():
        causes[name] = next(
            (c for c in fault.caused_by if c in faults and not _leads_to(c, name, causes)), None
        )

    def family(cause: str | None) -> Iterator[tuple[str, Fault, str | None]]:
        for name, fault in faults.items():
            if causes[name] == cause:
                yield name, fault, cause
                yield from family(name)

    return family(None)


def _leads_to(rule: str | None, ancestor: str, causes: dict[str, str | None]) -> bool:
    while rule is not None and rule != ancestor:
        rule = causes.get(rule)
    return rule is not None


def _not_a_patient(learners: list[Facts], traces: list[Trace]) -> str | None:
    if not any(trace.ops for trace in traces):
        return "The script computed nothing with PyTorch."
    if not any(trace.env_steps for trace in traces):
        return (
            "The script stepped no env, so it may be no reinforcement learning. An env is a class "
            "with `reset()` and a `step(action)` that returns an observation and a reward."
        )
    if not learners or (not learners[0].trace.backwards and any(t.backwards for t in traces)):
        return (
            "The script acts in one thread or process and learns in another, which the doctor "
            "cannot follow."
        )
    facts = learners[0]
    graph = facts.graph
    criticized = any(op.live_layers - graph.heads for op in graph.named.get("rsample", []))
    chooses = facts.sampled.samples or graph.on(facts.policy, "softmax", "log_softmax", "log_prob")
    values_actions = not facts.batches and not chooses and facts.trained - facts.critic
    if not facts.policy or criticized or values_actions:
        return (
            "No loss weights the log-probability of a sampled action, so this is no policy "
            "gradient. The doctor does not examine DQN, DDPG or SAC."
        )
    return None


def _doubt(facts: Facts, observed: dict[str, int]) -> str | None:
    """Why a script in which nothing was found is still not known to be healthy."""
    if observed["updates"] < 2:
        return "Fewer than two updates were seen. Raise --seconds, or --updates if you gave it."
    if not facts.batches:
        return "No log-probability of an action was found in any loss."
    if facts.policy_audit is None:
        return "Too few rows of the loss could be matched to env steps to check the returns."
    if not fitted(facts):
        return (
            "The advantages that your loss uses fit no model of the returns that the doctor "
            f"knows. The nearest misses them by {facts.policy_audit.fit.residual:.2g} of their "
            "spread."
        )
    return None


def _recovered(facts: Facts) -> dict[str, Any]:
    found: dict[str, Any] = {}
    audit = facts.policy_audit
    if audit and audit.exact:
        fit = audit.fit
        found |= {"gamma": fit.gamma, "lambda": fit.lam}
        found = {name: round(value, 4) for name, value in found.items() if value is not None}
        found |= {"residual": fit.residual, "critic": fit.uses_critic}
        found["shaped_rewards"] = fit.model.rewards != "env" and "rewards" not in audit.faults
    for batch in facts.batches[:1]:
        entropy = dynamics.entropy(facts)
        # By hand, a Gaussian's entropy is just its log-deviation, and cannot be told apart.
        if entropy or batch.scores[0].sample is None or batch.scores[0].op.name == "log_prob":
            found["entropy_weight"] = (
                float(f"{entropy.weight * facts.direction:.3g}") if entropy else 0.0
            )
        for clamp in batch.surrogate.clamps[:1]:
            found["clip"] = [bound and round(bound, 4) for bound in clamp.details["bounds"]]
    return found
