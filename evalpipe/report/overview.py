"""What a page opens with: the result in one sentence, and what was run."""

from typing import Any

from evalpipe.core.values import as_text
from evalpipe.report import diagnosis, wording
from evalpipe.results.run import Run
from evalpipe.results.sweep import Sweep

_NAMED = 3
_WORTH_SAYING = 0.05
"""The least difference in cost, as a share, that the sentence mentions."""


def headline(sweep: Sweep) -> str:
    """Such as "top_k=3 is the best of 3 on correctness; top_k=5 ties with it"."""
    name = diagnosis.main_metric(sweep[0])
    entry = next((each for each in sweep.ranking if each["metric"] == name), None)
    told = _of_sweep(sweep, entry) if len(sweep) > 1 and entry else _of_run(sweep[0], name)
    if all(run.is_complete for run in sweep):
        return f"{told}."
    return f"{'A' if len(sweep) > 1 else 'This'} run is incomplete. So far, {told}."


def _of_run(run: Run, name: str | None) -> str:
    value, ends = wording.figure(run, name) if name else (None, None)
    if name is None or value is None:
        return "no row has a score"

    rows = wording.plural(int(run.metric(name).scored.sum()), "row")
    title = wording.title(run, name).removesuffix(" ↓")
    told = f"{title} is {wording.number(value)} on {rows}"
    if ends:
        told += f", and likely between {wording.number(ends[0])} and {wording.number(ends[1])}"
    gates = run.summary["gates"]
    if failed := [gate["metric"] for gate in gates if not gate["passed"]]:
        told += f"; the {'gates' if len(failed) > 1 else 'gate'} on {_listed(failed)} failed"
    elif gates:
        told += "; every gate passed" if len(gates) > 1 else "; the gate passed"
    return told


def _of_sweep(sweep: Sweep, entry: dict[str, Any]) -> str:
    if entry["evaluator_differs"]:
        return _of_changed_evaluator(sweep, entry["metric"])
    runs = {run.id: run for run in sweep}
    best = runs[entry["best"]]
    tied = [runs[run_id] for run_id in entry["tied"]]
    label = sweep.label(best.id)
    name = entry["metric"]
    count = sum(name in run.metrics for run in sweep)
    if len(tied) == count - 1:
        told = f"None of the {count} runs is clearly better on {name}"
        cheapest = runs.get(entry["cheapest"])
        dearest = max(runs.values(), key=lambda run: run.target_cost or 0)
        if cheapest and (saving := _cost_against(cheapest, dearest)):
            return f"{told}; {sweep.label(cheapest.id)} {saving} than {sweep.label(dearest.id)}"
        return told
    if count == 2:
        (other,) = (run for run in sweep if run is not best and name in run.metrics)
        figures = (wording.number(wording.figure(run, name)[0]) for run in (best, other))
        told = f"{label} is better than {sweep.label(other.id)} on {name}"
        told += f" ({' against '.join(figures)})"
        return f"{told}, and {cost}" if (cost := _cost_against(best, other)) else told
    told = f"{label} is the best of {count} on {name}"
    if not tied:
        return f"{told}, and clearly ahead of the others"
    if len(tied) > 1:
        told += f"; {_listed([sweep.label(run.id) for run in tied])} tie with it"
        cheapest = runs.get(entry["cheapest"])
        saving = _cost_against(cheapest, best) if cheapest else ""
        return f"{told}, and {sweep.label(entry['cheapest'])} {saving}" if saving else told
    told += f"; {sweep.label(tied[0].id)} ties with it"
    return f"{told} and {cost}" if (cost := _cost_against(tied[0], best)) else told


def _of_changed_evaluator(sweep: Sweep, name: str) -> str:
    """A change in the scores may be all the evaluator's, so no run is called the better one."""
    told = f"The evaluator of {name} differs between these runs, so it can't say which is better"
    base, *others = (run for run in sweep if name in run.metrics)
    if base.metric(name).is_dataset_level:
        return told
    definition = base.metric(name).definition
    changed = (run for run in others if run.metric(name).definition.differs_from(definition))
    other = next(changed, others[-1])
    command = f"evalpipe calibrate {other.short_id} {name} --labels NAME --against {base.short_id}"
    return f'{told}; "{command}" says which evaluator agrees more with your labels'


def _cost_against(run: Run, other: Run) -> str:
    """By what the target costs for a sample, since the judges' cost is no part of the app's."""
    own = run.target_cost
    others = other.target_cost
    if own is None or not others or abs(own / others - 1) < _WORTH_SAYING:
        return ""
    if own >= 3 * others:
        return f"costs {own / others:.0f} times as much"
    return f"costs {abs(own / others - 1):.0%} {'more' if own > others else 'less'}"


def _listed(names: list[str]) -> str:
    if len(names) > _NAMED:
        names = [*names[: _NAMED - 1], f"{len(names) - _NAMED + 1} others"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]


def slice_values(sweep: Sweep, column: str) -> list[str]:
    """The values of a `group_by` column that any of the runs has."""
    return sorted({value for run in sweep for value in run.summary["slices"].get(column, ())})


def what_was_run(sweep: Sweep) -> tuple[list[tuple[str, str]], list[list[tuple[str, str]]]]:
    """The facts that all the runs share, and for each run those in which they differ."""
    changes = {change["key"] for each in sweep.comparisons for change in each["differences"]}
    facts = [_facts(run, changes) for run in sweep]
    keys = dict.fromkeys(key for own in facts for key in own)
    shared = [key for key in keys if len({own.get(key) for own in facts}) == 1]
    differing = [key for key in keys if key not in shared]
    # These would only repeat the settings that differ.
    if changes:
        differing = [key for key in differing if key not in ("prompt", "target")]
    for own, run in zip(facts, sweep, strict=True):
        own |= {key: as_text(_at(run.spec, key)) for key in changes}
    differing = [*sorted(changes - {"name"}), *differing]
    by_run = [[(key, own.get(key) or "(none)") for key in differing] for own in facts]
    return [(key, facts[0][key]) for key in shared], by_run


def _at(spec: Any, key: str) -> Any:
    """A key's parts may have dots of their own, as a model's name does."""
    if not isinstance(spec, dict):
        return None
    if key in spec:
        return spec[key]
    heads = (name for name in spec if key.startswith(f"{name}."))
    return next((_at(spec[name], key[len(name) + 1 :]) for name in heads), None)


def _facts(run: Run, changes: set[str]) -> dict[str, str]:
    source = run.summary["dataset"]
    has_run = "target" in run.summary["stages"]  # a rescored run's spec may still name one
    target = (run.spec.get("target") or {}) if has_run else {}
    version = f" version {source['version']}" if "version" in source else ""
    settings = {**(target.get("params") or {}), **(target.get("env") or {})}
    changed = {key.rpartition(".")[2] for key in changes if key.startswith("target.")}
    settings = {name: value for name, value in settings.items() if name not in changed}
    facts = {
        "dataset": f"{wording.source(source) or 'given in the call'}{version}, {wording.size(run)}",
        "target": as_text(target.get("run_fn") or (target.get("http") or {}).get("url")),
        "prompt": as_text(target.get("prompt")),
        "params": ", ".join(f"{k}={as_text(v)}" for k, v in settings.items() if v is not None),
        "models": ", ".join(_models(run)),
        "commit": wording.commit(run),
        "note": run.summary.get("note") or "",
    }
    return {key: value for key, value in facts.items() if value}


def _models(run: Run) -> list[str]:
    entries = run.spec.get("models") or {}
    own = run.spec.get("model")
    under_test = [(entries.get(own) or {}).get("name", own)] if isinstance(own, str) else []
    judges = {name for each in run.summary["definitions"].values() for name in each["judges"]}
    others = {entry["name"] for entry in entries.values() if isinstance(entry, dict)}
    return [
        *under_test,
        *sorted(others - judges - {*under_test}),
        *(f"{n} (judge)" for n in sorted(judges)),
    ]
