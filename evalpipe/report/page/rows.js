"use strict";
// Draws the rows of a report. Text reaches the page only as text nodes, never as markup.

const data = JSON.parse(document.getElementById("data").textContent);
const PAGE = 50;
const several = data.labels.length > 1;
const view = { search: "", flags: new Set(), sort: null, descending: false, shown: PAGE };
const byId = (id) => document.getElementById(id);

function make(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

function button(label, onclick) {
  return Object.assign(make("button", "", label), { type: "button", onclick });
}

const flat = (value) => (Array.isArray(value) ? value.join(" · ") : value);
const runKey = (run) => several && make("b", `key c${run % 8}`, run + 1);
const scoreOf = (side, name) => (side && Object.hasOwn(side.scores, name) ? side.scores[name] : null);

function number(value) {
  if (Number.isInteger(value)) return value.toLocaleString("en");
  return Math.abs(value) < 0.01 ? value.toPrecision(1) : value.toFixed(2);
}

const duration = (seconds) => (seconds < 1 ? `${Number((seconds * 1000).toPrecision(2))} ms` : `${seconds.toFixed(1)} s`);

function answerOf(trial) {
  if (trial.error) return trial.error.trim().split("\n").pop();
  return flat(trial.output[0]?.[1] ?? "");
}

function chip(value, goodness, marks) {
  if (marks.some((mark) => mark.error)) {
    return make("span", "chip warn", value === null ? "error" : `${number(value)} !`);
  }
  const tone = goodness === null ? "plain" : goodness < 0.5 ? "bad" : goodness >= 0.8 ? "good" : "plain";
  return make("span", `chip ${tone}`, value === null ? marks[0].label || "–" : number(value));
}

// The words of `after`, with those that `before` lacks marked, and those that it lost struck out.
function wordDiff(before, after) {
  const words = (text) => text.match(/[\p{sc=Han}\p{sc=Thai}]|[\p{L}\p{M}\p{N}]+\s*|[^]\s*/gu) || [];
  const [a, b] = [words(before), words(after)];
  const same = (i, j) => a[i].trim() === b[j].trim();
  const common = Array.from({ length: a.length + 1 }, () => new Uint16Array(b.length + 1));
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      common[i][j] = same(i, j) ? common[i + 1][j + 1] + 1 : Math.max(common[i + 1][j], common[i][j + 1]);
    }
  }
  if (common[0][0] * 4 < Math.min(a.length, b.length)) return [make("ins", "", after)];
  const parts = [];
  const add = (tag, text) =>
    parts.at(-1)?.localName === tag ? parts.at(-1).append(text) : parts.push(make(tag, "", text));
  for (let i = 0, j = 0; i < a.length || j < b.length; ) {
    if (i < a.length && j < b.length && same(i, j)) add("span", b[(i++, j++)]);
    else if (j === b.length || (i < a.length && common[i + 1][j] >= common[i][j + 1])) add("del", a[i++]);
    else add("ins", b[j++]);
  }
  return parts;
}

function fieldList(fields, baseFields = []) {
  const base = new Map(baseFields);
  return make("dl", "", ...fields.map(([name, value]) => {
    const old = base.get(name);
    let content = value || make("small", "", "(empty)");
    if (Array.isArray(value)) {
      const marked = (item) => (Array.isArray(old) && !old.includes(item) ? make("ins", "", item) : item);
      content = make("ol", value.length > 1 ? "" : "lone", value.map((item) => make("li", "", marked(item))));
    } else if (typeof old === "string" && old !== value) {
      content = wordDiff(old, value);
    }
    return [name && make("dt", "", name), make("dd", name ? "" : "whole", content)];
  }));
}

function traceOf(trial) {
  const total = Math.max(...trial.trace.map((span) => span.at + span.seconds), 1e-9);
  const spans = trial.trace.map((span) => {
    const extent = make("i");
    extent.style.left = `${(100 * span.at) / total}%`;
    extent.style.width = `${Math.max(1, (100 * span.seconds) / total)}%`;
    const name = make("span", span.error ? "error" : "", span.name, " ", make("small", "", span.kind));
    name.style.paddingLeft = `${span.depth * 14}px`;
    const time = make("small", "n", duration(span.seconds));
    const fields = span.error ? [...span.fields, ["error", span.error]] : span.fields;
    return make("details", "span", make("summary", "", name, make("div", "track", extent), time), fieldList(fields));
  });
  return make("details", "trace", make("summary", "", "Trace ", make("small", "", trial.trace_id)), spans);
}

function trialCard(row, run, index) {
  const side = row.runs[run];
  const trial = side.trials[index];
  const base = row.runs[0].trials[run ? Math.min(index, row.runs[0].trials.length - 1) : 0];
  const title = [several ? data.labels[run] : "Output", side.trials.length > 1 && `trial ${index + 1}`];
  const marks = Object.entries(side.scores).map(([name, [, goodness, trials]]) => {
    const mark = trials[index];
    const agrees = trials.every((other) => (other.score ?? mark.score) === mark.score);
    const error = !trial.error && mark.error && make("span", "error", mark.error, "\n");
    const label = "score" in mark && mark.label && make("b", "", mark.label, " ");
    const score = chip(mark.score ?? null, agrees ? goodness : null, [mark]);
    return [make("dt", "", name), make("dd", "", score, label, error, mark.explanation)];
  });
  return make("div", "side",
    make("h3", "", runKey(run), title.filter(Boolean).join(", "),
      "latency" in trial && make("small", "", duration(trial.latency))),
    trial.transcript && fieldList(trial.transcript.map(([speaker, text, turn]) =>
      [`${turn} ${speaker}${turn === trial.failed_turn ? " (failed)" : ""}`, text])),
    trial.error ? make("pre", "error", trial.error) : !trial.transcript && fieldList(trial.output, base.error ? [] : base.output),
    trial.reasoning && make("details", "", make("summary", "", "Reasoning"), make("pre", "", trial.reasoning)),
    make("dl", "marks", ...marks),
    trial.trace && traceOf(trial));
}

function toggle(line, row) {
  const isOpen = line.ariaExpanded === "true";
  line.ariaExpanded = !isOpen;
  if (isOpen) return line.nextSibling.remove();
  const most = Math.max(...row.runs.map((side) => side?.trials.length ?? 0));
  const cards = Array.from({ length: most }, (_, index) =>
    row.runs.map((side, run) => side?.trials[index] && trialCard(row, run, index)));
  const cell = make("td", "", fieldList(row.fields), make("div", "sides", ...cards));
  cell.colSpan = columns.length;
  line.after(make("tr", "detail", cell));
}

const columns = [
  { title: "Row", className: "id", key: (row) => row.id, cell: (row) => make("div", "clip", row.id) },
  {
    title: data.rows[0]?.fields[0]?.[0] ?? "input",
    key: (row) => flat(row.fields[0]?.[1] ?? ""),
    cell: (row) => make("div", "clip", flat(row.fields[0]?.[1] ?? "")),
  },
  {
    title: "output",
    key: (row) => answerOf(row.runs[0].trials[0]),
    cell: (row) => row.runs.map((side, run) => {
      const trial = side?.trials[0];
      const classes = `clip ${several ? "one" : ""} ${trial?.error ? "error" : ""}`;
      return make("div", classes, runKey(run), trial ? answerOf(trial) : "(not in this run)");
    }),
  },
  ...data.metrics.map(([name, sign]) => ({
    title: name,
    className: "metric",
    // Worst first; in a comparison, the largest loss first.
    key: (row) => {
      const [base, ...others] = row.runs.map((side) => scoreOf(side, name)?.[0] ?? NaN);
      return several ? Math.min(...others.map((value) => sign * (value - base))) : sign * base;
    },
    cell: (row) => row.runs.map((side) => chip(...(scoreOf(side, name) ?? [null, null, [{}]]))),
  })),
];

function textsOf(value) {
  if (typeof value === "string") return [value];
  return value && typeof value === "object" ? Object.values(value).flatMap(textsOf) : [];
}

function matches(row) {
  if (![...view.flags].every((flag) => row.flags.includes(flag))) return false;
  if (view.search) row.text ??= textsOf([row.id, row.fields.map(([, v]) => v), row.runs]).join("\n").toLowerCase();
  return !view.search || row.text.includes(view.search);
}

function compare(one, other) {
  const [a, b] = [view.sort.key(one), view.sort.key(other)];
  if (Number.isNaN(a) || Number.isNaN(b)) return Number.isNaN(a) - Number.isNaN(b);
  const order = typeof a === "string" ? a.localeCompare(b, undefined, { numeric: true }) : a - b;
  return view.descending ? -order : order;
}

function lineOf(row) {
  const line = make("tr", "row", columns.map((column) => make("td", "", column.cell(row))));
  Object.assign(line, { tabIndex: 0, ariaExpanded: false, onclick: () => toggle(line, row) });
  line.onkeydown = (event) => {
    const lines = [...document.querySelectorAll(".row")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) lines[lines.indexOf(line) + step]?.focus();
    else if (event.key === "Enter" || event.key === " ") toggle(line, row);
    else return;
    event.preventDefault();
  };
  return line;
}

function draw(shown = PAGE) {
  const rows = data.rows.filter(matches);
  if (view.sort) rows.sort(compare);
  const body = byId("table").tBodies[0];
  if (shown === PAGE) body.replaceChildren();
  body.append(...rows.slice(shown - PAGE, shown).map(lineOf));
  view.shown = shown;
  byId("count").textContent = `${number(rows.length)} of ${number(data.rows.length)} rows`;
  byId("more").hidden = rows.length <= shown;
}

function sortBy(column, header) {
  view.descending = view.sort === column && !view.descending;
  view.sort = column;
  for (const other of header.parentNode.children) other.ariaSort = null;
  header.ariaSort = view.descending ? "descending" : "ascending";
  draw();
}

byId("table").tHead.append(make("tr", "", columns.map((column) => {
  const header = make("th", column.className, button(column.title, () => sortBy(column, header)));
  return header;
})));

for (const flag of ["failed", "errored", ...(several ? ["changed"] : []), "flaky"]) {
  const count = data.rows.filter((row) => row.flags.includes(flag)).length;
  const filter = button(`${flag[0].toUpperCase()}${flag.slice(1)} ${number(count)}`, () => {
    filter.ariaPressed = !view.flags.delete(flag) && Boolean(view.flags.add(flag));
    draw();
  });
  byId("filters").append(Object.assign(filter, { disabled: !count, ariaPressed: false }));
}

const order = several ? "most regressed" : "worst";
byId("extent").textContent = data.rows.length === data.total
  ? `${order} first`
  : `the ${number(data.worst)} ${order} and a sample of ${number(data.rows.length - data.worst)}, ` +
    `of ${number(data.total)} rows; evalpipe export has them all`;
byId("search").oninput = (event) => {
  view.search = event.target.value.trim().toLowerCase();
  draw();
};
byId("more").onclick = () => draw(view.shown + PAGE);
byId("theme").onclick = () => {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
};
document.onkeydown = (event) => {
  if (event.key === "/" && event.target !== byId("search")) {
    event.preventDefault();
    byId("search").focus();
  }
};
draw();
