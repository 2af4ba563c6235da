// Draws a row's values. Each is a text, a list of values, or {pairs: [[name, value], ...]}.

import { make, text } from "evalpipe/dom";

export function textsIn(value) {
  if (typeof value === "string") return [value];
  if (Array.isArray(value)) return value.flatMap(textsIn);
  return value ? value.pairs.flatMap(([, item]) => textsIn(item)) : [];
}

export const empty = (name = "") => make("span", "soft", `${name} (empty)`.trim());

// One line for a list of rows. Of several parts it is the first, even if that is empty.
export function gist(value) {
  const [name, part] = value?.pairs?.[0] ?? ["", value];
  return textsIn(part).join(" · ").trim().slice(0, 600) || empty(name);
}

export function drawValue(value, drawText = (own) => own) {
  if (typeof value === "string") return value.trim() ? text("div", "text", drawText(value)) : empty();
  if (!Array.isArray(value)) return value.pairs.length ? fieldList(value.pairs) : empty();
  if (value.length < 2) return value.length ? drawValue(value[0]) : empty();
  return make("ol", "", value.map((item) => make("li", "", drawValue(item))));
}

export function fieldList(pairs, draw = (_, value) => drawValue(value)) {
  return make("dl", "", pairs.map(([name, value]) => make("div", "pair", text("dt", "", name), make("dd", "", draw(name, value)))));
}
