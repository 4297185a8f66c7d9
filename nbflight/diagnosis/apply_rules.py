"""The list of rules, and the loop that runs them."""

from __future__ import annotations

from dataclasses import replace

from nbflight.diagnosis.analysis.disagreements import find_disagreements
from nbflight.diagnosis.analysis.wait_graph import WaitGraph
from nbflight.diagnosis.findings import Finding
from nbflight.diagnosis.rule import Context, Rule
from nbflight.diagnosis.rules.crossed_p2p import find_crossed_p2p
from nbflight.diagnosis.rules.deadlock import find_deadlocks
from nbflight.diagnosis.rules.early_exit import find_early_exits
from nbflight.diagnosis.rules.logs import find_in_log
from nbflight.diagnosis.rules.mismatch import find_mismatches
from nbflight.diagnosis.rules.missing import find_missing
from nbflight.diagnosis.rules.own_state import find_own_states, find_unexplained_failure
from nbflight.diagnosis.rules.samples import find_in_samples
from nbflight.diagnosis.rules.silent import find_unanswered, find_unrecorded
from nbflight.diagnosis.rules.stalled import find_stalls
from nbflight.diagnosis.rules.stragglers import find_stragglers
from nbflight.diagnosis.rules.values.crossed import find_crossed
from nbflight.diagnosis.rules.values.diverged import find_diverged
from nbflight.diagnosis.rules.values.nonfinite import find_nonfinite
from nbflight.diagnosis.rules.values.same_data import find_same_data

# Each rule sees what those above it have found. Warnings come last, so that they hide no fault.
RULES: tuple[Rule, ...] = (
    find_own_states,
    find_deadlocks,
    find_missing,
    find_crossed_p2p,
    find_early_exits,
    find_stalls,
    find_mismatches,
    find_unrecorded,
    find_unanswered,
    find_unexplained_failure,
    find_nonfinite,
    find_diverged,
    find_crossed,
    find_same_data,
    find_stragglers,
)


def apply_rules(graph: WaitGraph) -> list[Finding]:
    """The faults, earliest first, and then the warnings."""
    # The other rules need a history of operations.
    if graph.evidence.shows_only_failures or graph.evidence.is_sampled:
        only = find_in_samples if graph.evidence.is_sampled else find_in_log
        return [candidate.finding for candidate in only(Context(graph, ()))]
    context = Context(graph, find_disagreements(graph))
    for rule in RULES:
        found = list(rule(context))
        dropped = {old for candidate in found for old in candidate.replaces}
        context = replace(context, earlier=[*(old for old in context.earlier if old not in dropped), *found])
    findings = [candidate.finding for candidate in context.earlier if candidate.is_ready]
    faults = [finding for finding in findings if finding.is_fault]
    faults.sort(key=lambda finding: (finding.since_ns, finding.culprits))
    return faults + [finding for finding in findings if not finding.is_fault]
