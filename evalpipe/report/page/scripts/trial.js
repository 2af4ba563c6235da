// Draws what the target did in one trial: its output or transcript, its error, and its trace.

import { wordDiff } from "evalpipe/diff";
import { folded, make, text } from "evalpipe/dom";
import { duration } from "evalpipe/format";
import { empty, fieldList, gist, drawValue } from "evalpipe/values";

const LONG_RESULT = 240;

export function answerOf(trial) {
  if (trial.error) return make("span", "error", trial.error.slice(0, 600));
  if (!trial.transcript) return "output" in trial && gist(trial.output);
  return trial.transcript.findLast(([speaker]) => speaker === "assistant")?.[1].slice(0, 600) || empty("reply");
}

function transcriptOf(trial) {
  const lines = trial.transcript.map(([speaker, said, turn], place) => {
    const isSpoken = speaker === "user" || speaker === "assistant";
    const opensTurn = turn !== (trial.transcript[place - 1]?.[2] ?? 0);
    const body = said ? text("div", "text", said) : empty();
    const isFolded = !isSpoken && said.length > LONG_RESULT;
    const title = [speaker, opensTurn && ` · turn ${turn}`, opensTurn && turn === trial.failed_turn && " · failed"];
    const classes = ["said", isSpoken ? speaker : "aside", turn === trial.failed_turn && "failed"];
    return make("div", classes.filter(Boolean).join(" "),
      make("small", "", title),
      isFolded ? folded(`${said.slice(0, 100)}…`, "", body) : body);
  });
  return make("div", "transcript", lines);
}

function outputOf(output, base) {
  const diffed = (value, old) => drawValue(value, (own) => (typeof old === "string" ? wordDiff(old, own) : own));
  if (!output.pairs?.length) return diffed(output, base);
  const old = new Map(base?.pairs);
  return fieldList(output.pairs, (name, value) => diffed(value, old.get(name)));
}

export function traceOf(trial) {
  if (!trial.trace) return null;
  const total = trial.trace.reduce((most, span) => Math.max(most, span.at + span.seconds), 1e-9);
  const spans = trial.trace.map((span) => {
    const extent = make("i");
    extent.style.left = `${(100 * span.at) / total}%`;
    extent.style.width = `${Math.max(1, (100 * span.seconds) / total)}%`;
    const failed = span.fields.some(([name]) => name === "error");
    const name = make("span", failed ? "error" : "", span.name, " ", make("small", "", span.kind));
    name.style.paddingLeft = `${Math.min(span.depth, 8) * 14}px`;
    const title = [name, make("div", "track", extent), make("small", "n", duration(span.seconds))];
    return folded(title, "span", fieldList(span.fields));
  });
  return folded(["Trace ", make("small", "", trial.trace_id)], "trace", spans);
}

// With `base`, another trial, the words that differ from its output are marked.
export function resultOf(trial, base = null) {
  const hasOutput = "output" in trial && !trial.error && !(trial.transcript && !trial.output.pairs?.length);
  const isUnfinished = trial.finish_reason && !["stop", "tool_calls"].includes(trial.finish_reason);
  return [
    trial.transcript && transcriptOf(trial),
    hasOutput && make("div", "output", outputOf(trial.output, base?.output)),
    isUnfinished && make("p", "soft", `The reply ended with: ${trial.finish_reason}`),
    trial.error && text("div", "text error output", trial.error),
    trial.traceback && folded("Traceback", "", make("pre", "", trial.traceback)),
    trial.reasoning && folded("Reasoning", "", text("div", "text", trial.reasoning)),
  ];
}
