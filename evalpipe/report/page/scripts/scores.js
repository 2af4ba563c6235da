// Draws scores: as chips in the list of rows, and with their explanations in an open row.

import { folded, make, text } from "evalpipe/dom";
import { number } from "evalpipe/format";

function toneOf(goodness) {
  if (typeof goodness !== "number") return "plain";
  if (goodness < 0.5) return "bad";
  return goodness >= 0.8 ? "good" : "plain";
}

function chip(value, goodness, results) {
  const hasValue = typeof value === "number";
  if (results.some((result) => result.error)) return make("span", "chip warn", hasValue ? `${number(value)} !` : "error");
  return make("span", `chip ${toneOf(goodness)}`, hasValue ? number(value) : results[0]?.label || "–");
}

// A metric's score in each run. One chip stands for runs that all agree.
export function chipsOf(row, name) {
  const chips = row.runs.map((side) => {
    const [, value, goodness] = side?.scores.find(([own]) => own === name) ?? [];
    const results = side?.trials.flatMap((trial) => trial.results.filter((result) => result.metric === name));
    return chip(value, goodness, results ?? []);
  });
  const agree = chips.every((each) => each.textContent === chips[0].textContent);
  return make("span", "score", make("small", "", name), agree ? chips[0] : chips);
}

export function marksOf(trial) {
  const results = trial.results.map((result) => [
    text("dt", "", result.metric),
    make("dd", "",
      chip(result.score, result.goodness, [result]),
      typeof result.score === "number" && result.label && text("b", "", result.label, " "),
      !trial.error && result.error && text("span", "text error", result.error, "\n"),
      text("span", "text", result.explanation),
      result.traceback && folded("Traceback", "", make("pre", "", result.traceback))),
  ]);
  return make("dl", "results", results);
}
