// Which set labels go to, who gives them, and which metric they check. The browser remembers these.

import { data, make, select } from "evalpipe/dom";

const choices = new Map(data.labelling.choices);
const kept = JSON.parse(localStorage.getItem("labelling") ?? "{}");
const metric = choices.has(kept.metric) ? kept.metric : [...choices.keys()][0];

// Labels of different things must not mix, so each metric starts with a set of its own.
const setFor = (name) => new Map(kept.sets).get(name) ?? (name ?? "labels").replace(/[^\p{L}\p{N}_]+/gu, "-").replace(/^-/, "");

export const settings = { metric, set: setFor(metric), who: kept.who ?? data.labelling.who };

export const labelChoices = () => choices.get(settings.metric) ?? ["yes", "no"];

export function settingsForm(onchange) {
  function change(changes) {
    Object.assign(settings, changes);
    kept.sets = [...new Map(kept.sets).set(settings.metric, settings.set)];
    localStorage.setItem("labelling", JSON.stringify({ ...settings, sets: kept.sets }));
    set.value = settings.set;
    document.activeElement.blur();
    onchange();
  }
  function field(key) {
    const input = Object.assign(make("input"), { value: settings[key] });
    return Object.assign(input, { onchange: () => change({ [key]: input.value.trim() }) });
  }
  const set = field("set");
  const known = make("datalist", "", data.labelling.sets.map((name) => make("option", "", name)));
  known.id = "sets";
  set.setAttribute("list", known.id);
  const names = [...choices.keys()].map((name) => [name, name]);
  const metrics = select("Metric to check", names, (name) => change({ metric: name, set: setFor(name) }), settings.metric);
  return make("div", "settings",
    make("label", "", "Metric to check", metrics),
    make("label", "", "Label set", set, known),
    make("label", "", "Your name", field("who")));
}
