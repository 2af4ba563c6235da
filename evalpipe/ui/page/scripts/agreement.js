// Draws how far a metric agrees with the labels so far.

import { address } from "evalpipe/api";
import { make, text } from "evalpipe/dom";
import { number, plural } from "evalpipe/format";

const LISTED = 20;
const FIGURES = { accuracy: "Agreement", kappa: "Cohen's kappa", spearman: "Spearman", judge_mean: "The metric's mean" };

function figure(title, value, ends) {
  const interval = ends && make("small", "", ` ${ends[0].toFixed(2)} to ${ends[1].toFixed(2)}`);
  return [make("dt", "", title), make("dd", "", make("b", "", value.toFixed(3)), interval)];
}

function confusionOf(confusion) {
  const labels = Object.keys(confusion);
  const head = make("tr", "", make("th", "", "you ↓  metric →"), labels.map((label) => text("th", "n", label)));
  const lines = labels.map((own) =>
    make("tr", "", text("td", "", own), labels.map((other) => make("td", "n", number(confusion[own][other])))));
  return make("table", "grid", head, lines);
}

function disagreementOf(run, row) {
  const link = Object.assign(make("a", "", `Row ${row.row_id}`), { href: `${address("/runs", { id: run })}#open=${row.row}` });
  const said = `: you said ${row.human}, and the metric ${row.label ?? number(row.score)}`;
  return make("p", "", link, said, row.explanation && text("small", "clip", row.explanation));
}

export function agreementOf(found, metric) {
  const title = make("h2", "", `${metric} against the labels`, found.n > 0 && make("small", "", plural(found.n, "row")));
  if (!found.n) return [title, make("p", "soft", found.notes[0] ?? "Label a few rows, and the figures will appear here.")];
  const shown = Object.entries(FIGURES).filter(([key]) => typeof found[key] === "number" && !(key === "spearman" && found.confusion));
  const figures = shown.map(([key, name]) => figure(name, found[key], found[`${key}_ci`]));
  const rest = found.disagreeing - LISTED;
  return [
    title,
    make("dl", "", figures, found.corrected && figure("Corrected mean", found.corrected.mean, found.corrected.ci)),
    found.corrected && make("p", "", make("small", "", "The corrected mean estimates what you would give all of the rows.")),
    found.notes.map((note) => make("p", "", make("small", "", `Note: ${note}`))),
    found.confusion && confusionOf(found.confusion),
    found.disagreeing !== null && make("h3", "", `${plural(found.disagreeing, "row")} where you disagree`),
    found.disagreements.slice(0, LISTED).map((row) => disagreementOf(found.run, row)),
    rest > 0 && make("p", "soft", `and ${number(rest)} more, which evalpipe calibrate --json lists`),
  ];
}
