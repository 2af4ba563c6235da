// Draws one row: its line in the list, and all of it when it is open.

import { button, data, make, text } from "evalpipe/dom";
import { duration } from "evalpipe/format";
import { chipsOf, marksOf } from "evalpipe/scores";
import { answerOf, resultOf, traceOf } from "evalpipe/trial";
import { fieldList, gist, drawValue } from "evalpipe/values";

const several = data.runs.length > 1;
const runKey = (run) => several && make("b", `key c${run % 8}`, run + 1);

export function lineOf(row) {
  const first = row.runs.find(Boolean);
  const trial = first.trials[first.worst];
  const asked = trial.transcript?.find(([speaker]) => speaker === "user")?.[1] ?? first.fields[0]?.[1];
  const answers = row.runs.map((side, run) => make("div", "answer", runKey(run),
    text("div", several ? "clip one" : "clip", side ? answerOf(side.trials[side.worst]) : make("i", "soft", "not in this run"))));
  const hasNoOutput = row.runs.every((side) => !side || side.trials.every((own) => own.error));
  return make("div", "row",
    text("div", "id clip", first.id),
    text("div", "clip", asked && gist(asked)),
    make("div", "answers", answers),
    make("div", "scores", hasNoOutput ? make("span", "chip warn", "error") : data.metrics.map((name) => chipsOf(row, name))));
}

// A field that differs between the runs, such as an edited reference, is shown for each.
function fieldsOf(row) {
  const sides = row.runs.map((side) => side && new Map(side.fields));
  const names = new Set(sides.flatMap((fields) => [...(fields?.keys() ?? [])]));
  return fieldList([...names].map((name) => [name]), (name) => {
    const values = sides.map((fields) => fields && (fields.get(name) ?? ""));
    const present = values.filter((value) => value !== null);
    if (new Set(present.map((value) => JSON.stringify(value))).size === 1) return drawValue(present[0]);
    return values.map((value, run) => value !== null && make("div", "answer", runKey(run), drawValue(value)));
  });
}

function cardOf(row, run, number, base, extra) {
  const side = row.runs[run];
  const trial = side.trials[number];
  const title = [several ? data.runs[run].label : "Output", side.trials.length > 1 && `, trial ${number}`];
  return make("div", "side",
    make("h3", "", runKey(run), title, "latency" in trial && make("small", "", duration(trial.latency))),
    resultOf(trial, base),
    marksOf(trial),
    traceOf(trial),
    !trial.error && extra?.(data.runs[run].id, side, number));
}

// `extra` draws what the app adds to each trial's card.
export function detailOf(row, extra) {
  const cards = make("div", "sides");
  function drawCards(showsDiff) {
    const most = Math.max(...row.runs.map((side) => side?.trials.length ?? 0));
    const trials = Array.from({ length: most }, (_, number) => row.runs.map((side, run) => {
      const base = showsDiff && run > 0 && (row.runs[0].trials[number] ?? row.runs[0].trials[0]);
      return side?.trials[number] && cardOf(row, run, number, base || null, extra);
    }));
    cards.replaceChildren(...trials.flat().filter(Boolean));
  }
  const diff = button("Mark the words that changed", () => {
    diff.ariaPressed = diff.ariaPressed !== "true";
    drawCards(diff.ariaPressed === "true");
  }, "diff");
  drawCards(false);
  const canDiff = row.runs[0] && row.runs.slice(1).some((side) => side && !side.trials[0].transcript);
  return make("div", "detail", fieldsOf(row), canDiff && diff, cards);
}
