// Draws scores: as chips in the list of rows, and with their explanations in an open row.

import { folded, make, text } from "evalpipe/dom";
import { number } from "evalpipe/format";

function toneOf(goodness) {
  if (typeof goodness !== "number") return "plain";
  if (goodness < 0.5) return "bad";
  return goodness >= 0.8 ? "good" : "plain";
}

function chip(value, goodness, marks) {
  const hasValue = typeof value === "number";
  if (marks.some((mark) => mark.error)) return make("span", "chip warn", hasValue ? `${number(value)} !` : "error");
  return make("span", `chip ${toneOf(goodness)}`, hasValue ? number(value) : marks[0]?.label || "–");
}

// A metric's score in each run. One chip stands for runs that all agree.
export function chipsOf(row, name) {
  const chips = row.runs.map((side) => {
    const [, value, goodness] = side?.scores.find(([own]) => own === name) ?? [];
    const marks = side?.trials.flatMap((trial) => trial.marks.filter((mark) => mark.metric === name));
    return chip(value, goodness, marks ?? []);
  });
  const agree = chips.every((each) => each.textContent === chips[0].textContent);
  return make("span", "score", make("small", "", name), agree ? chips[0] : chips);
}

export function marksOf(trial) {
  const marks = trial.marks.map((mark) => [
    text("dt", "", mark.metric),
    make("dd", "",
      chip(mark.score, mark.goodness, [mark]),
      typeof mark.score === "number" && mark.label && text("b", "", mark.label, " "),
      !trial.error && mark.error && text("span", "text error", mark.error, "\n"),
      text("span", "text", mark.explanation),
      mark.traceback && folded("Traceback", "", make("pre", "", mark.traceback))),
  ]);
  return make("dl", "marks", marks);
}
