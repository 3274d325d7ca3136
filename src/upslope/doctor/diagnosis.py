"""Runs the rules on a script's traces, ranks what they find, and gives the verdict."""

from collections.abc import Collection, Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from upslope.doctor import outlook
from upslope.doctor.analysis import dynamics
from upslope.doctor.analysis.consistency import consistency
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.learners import find_learners
from upslope.doctor.analysis.trace import Trace
from upslope.doctor.analysis.warm_up import closed_gate
from upslope.doctor.candidates import Candidates, candidates
from upslope.doctor.findings import Finding
from upslope.doctor.locations import Sources
from upslope.doctor.report import NotChecked, Report, Verified, plain
from upslope.doctor.rules import RULES
from upslope.doctor.rules.audited import fitted, shapes_rewards, subject
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.env_experiments.runner import FAILED

_MAX_LEARNERS = 2
"""Workers run the same code, so the rules read only the busiest."""


@np.errstate(all="ignore")
def run_rules(
    traces: list[Trace],
    sources: Sources,
    ignored: Collection[str] = (),
    experiments: dict[str, Result] | None = None,
) -> Report:
    """`experiments` holds the results of the env rules, if the script has an env of its own."""
    observed = {
        "env_steps": sum(step.num_envs for t in traces for step in t.env_steps),
        "backward_passes": sum(
            max([len(t.backwards), *(each.backward_passes for each in t.milestones)])
            for t in traces
        ),
        "updates": 0,
    }
    if not any(trace.ops for trace in traces):  # A table may learn from an env, too.
        skips: dict[str, Result] = dict.fromkeys(RULES, Skip("PyTorch computed nothing"))
        report = judge(skips | (experiments or {}), sources, ignored, editable=True)
        return replace(
            report, reason="The script computed nothing with PyTorch.", observed=observed
        )
    try:
        everyone = find_learners(traces)
        observed["env_steps"] = sum(len(each.steps) for each in everyone) or observed["env_steps"]
        observed["updates"] = sum(each.update_count for each in everyone)
        if any(each.policy for each in everyone):  # Of those, only the taped updates are read.
            observed["backward_passes"] = sum(len(each.trace.backwards) for each in everyone)
        learners = everyone[:_MAX_LEARNERS]
        learner = next(filter(fitted, learners), learners[0])
    except Exception as error:  # Scripts are endless in variety.
        failed = [NotChecked(name, FAILED, True) for name in RULES]
        reason = (
            f"The doctor failed to read this script, which is no fault of the script's: {error!r}"
        )
        return Report(reason, not_checked=failed, observed=observed)

    measured = _review_experiments(experiments or {}, learner)
    results = {name: _result(rule, learners, measured.get(name)) for name, rule in RULES.items()}
    report = judge(results, sources, ignored, editable=True)
    if report.reason:
        return replace(report, observed=observed)
    errors = any(isinstance(r, Fault) and r.severity == "error" for r in results.values())
    return replace(
        report,
        reason=_doubt(learner, observed, bool(report.findings)),
        recovered=_recovered(learner, errors),
        observed=observed,
        returns=outlook.returns(learner),
        next_step=outlook.first_step(learner),
        notes=[*report.notes, *outlook.unseen(learner, sources)],
    )


def judge(
    results: dict[str, Result],
    sources: Sources,
    ignored: Collection[str] = (),
    editable: bool = False,
) -> Report:
    """Ranks and places the faults. Its only reason for doubt is a rule that failed to run."""
    results = {name: results[name] for name in RULES if name in results}
    found = {name: each for name, each in results.items() if isinstance(each, Fault)}
    errors = any(fault.severity == "error" for fault in found.values())
    for name, fault in found.items():
        causes = [cause for cause in fault.caused_by if isinstance(results.get(cause), Fault)]
        if fault.only_if_unexplained and causes:
            results[name] = Skip(f"{causes[0]} explains what it sees")
        elif fault.last_resort and errors:
            results[name] = Skip("an error may explain what it sees")
    notes = [
        f"A finding of {n} was ignored." for n in sorted(ignored) if isinstance(results[n], Fault)
    ]
    results |= dict.fromkeys(ignored, Skip("left out with --ignore", applies=False))
    faults = {name: each for name, each in results.items() if isinstance(each, Fault)}
    skipped = {name: each for name, each in results.items() if isinstance(each, Skip)}
    failed = any(skip.why.startswith(FAILED) for skip in skipped.values())
    return Report(
        "Some of the doctor's own checks failed on this code." if failed else None,
        [_finding(name, fault, cause, sources, editable) for name, fault, cause in _ranked(faults)],
        [
            Verified(
                name, RULES[name].verified, each.measured, plain(each.evidence), RULES[name].family
            )
            for name, each in results.items()
            if isinstance(each, Pass)
        ],
        [NotChecked(name, skip.why, skip.applies) for name, skip in skipped.items()],
        notes=notes,
    )


def _result(rule: Rule, learners: list[Facts], experiment: Result | None) -> Result:
    """A fault in any learner or in the env counts, and then a pass."""
    try:
        results = [result for facts in learners if (result := rule.run(facts))]
    except Exception as error:  # The other rules still count.
        return Skip(f"{FAILED}: {error!r}")
    if experiment and (rule.tier == "experiment" or isinstance(experiment, Fault)):
        results.append(experiment)
    results = results or [Skip("the script steps no env of its own", applies=False)]
    return min(results, key=lambda result: (Fault, Pass, Skip).index(type(result)))


def _review_experiments(experiments: dict[str, Result], facts: Facts) -> dict[str, Result]:
    """Let each rule excuse or soften a fault of the env that the script makes up for."""
    reviewed = dict(experiments)
    for name, rule in RULES.items():
        result = experiments.get(name)
        if rule.review_env_fault and isinstance(result, Fault):
            reviewed[name] = rule.review_env_fault(result, facts)
    return reviewed


def _finding(
    name: str, fault: Fault, cause: str | None, sources: Sources, editable: bool
) -> Finding:
    patches, errors = candidates(name, fault, sources) if editable else Candidates([], [])
    return Finding(
        rule=name,
        severity=fault.severity,
        message=fault.message,
        measured=fault.measured,
        evidence=plain(fault.evidence),
        why=RULES[name].why,
        fix=fault.fix or RULES[name].fix,
        caused_by=cause,
        patches=patches,
        edit_risk=patches[0].risk if patches and not cause else None,
        edit_errors=errors,
        **asdict(sources.locate(fault.sites, fault.around)),
    )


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


def _doubt(facts: Facts, observed: dict[str, int], has_findings: bool) -> str | None:
    """Why the script is not known to be healthy, apart from its findings."""
    audit = facts.audit
    if audit and not audit.exact:
        return (
            f"{subject(facts).capitalize()} fit no model of the returns that the doctor knows"
            f"{', so there may be a fault beyond those below' * has_findings}. The nearest model "
            f"misses them by {audit.fit.residual:.2g} of their spread."
        )
    if not observed["backward_passes"]:
        gate = closed_gate(facts)
        if gate and gate.opens_at and not (gate.is_stalled or facts.play.ended):
            return (
                "No backward pass was seen. The script is still warming up: its count has reached "
                f"{gate.reached:,g} of {gate.limit:,g}, so learning should begin at about step "
                f"{gate.opens_at:,.0f}. Shorten the warm-up for the doctor, or raise --seconds."
            )
        return "No backward pass was seen."
    if not facts.steps:
        return (
            "The script stepped no env, so its rewards and returns were not checked. An env is a "
            "class with `reset()` and a `step(action)` that returns an observation and a reward."
        )
    if not facts.policy and not facts.replay:
        return (
            "It is no policy gradient, and no regression of Q-values on targets could be read, so "
            "only the general rules ran."
        )
    if facts.policy and not facts.batches:
        return "No log-probability of an action was found in any loss."
    if observed["updates"] < 2 and not has_findings:
        return "Fewer than two updates were seen. " + (
            "The whole run makes no more, which is far too few to learn from."
            if facts.play.ended
            else "Raise --seconds, or --updates if you gave it."
        )
    if audit is None:
        return "Too few rows of the loss could be matched to env steps to check the returns."
    if not consistency(facts).holds and not has_findings:
        return "The network's outputs differ between acting and learning, for no known cause."
    return None


def _recovered(facts: Facts, has_errors: bool) -> dict[str, Any]:
    found: dict[str, Any] = {}
    audit = facts.audit
    if audit and audit.exact:
        fit = audit.fit
        found |= {"gamma": fit.gamma, "lambda": fit.lam}
        found = {name: round(value, 4) for name, value in found.items() if value is not None}
        found["residual"] = fit.residual
        if facts.replay:
            found |= {"bootstrap": fit.model.values} if fit.gamma is not None else {}
            found |= {"n_steps": audit.rollouts.span} if audit.rollouts.span > 1 else {}
        elif fit.uses_critic or not (has_errors and facts.critic):  # An error may hide its part.
            found["critic"] = fit.uses_critic
        if fit.model.window and fit.model.traces == "none":
            found["n_steps"] = fit.model.window
        found["shaped_rewards"] = shapes_rewards(facts)
    for batch in facts.batches[:1]:
        entropy = dynamics.entropy(facts)
        # By hand, a Gaussian's entropy is just its log-deviation, and cannot be told apart.
        if entropy or batch.scores[0].sample is None or batch.scores[0].op.name == "log_prob":
            found["entropy_weight"] = (
                float(f"{entropy.weight * facts.direction:.3g}") if entropy else 0.0
            )
        for clamp in batch.surrogate.clamps[:1]:
            found["clip"] = [bound and round(bound, 4) for bound in clamp.arguments.bounds]
    return found
