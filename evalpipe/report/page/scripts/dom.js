// Makes elements. Text reaches the page only as text nodes, never as markup.

export const data = JSON.parse(document.getElementById("data").textContent);

export const byId = (id) => document.getElementById(id);

export function make(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  for (const child of children.flat(Number.POSITIVE_INFINITY)) {
    if (child || child === 0) node.append(child);
  }
  return node;
}

// An element of users' text, which runs in the direction of its own script.
export const text = (tag, className, ...children) => Object.assign(make(tag, className, children), { dir: "auto" });

export const button = (label, onclick, className = "") =>
  Object.assign(make("button", className, label), { type: "button", onclick });

export function select(name, options, onchange, value = "") {
  const choices = options.map(([key, label]) => Object.assign(make("option", "", label), { value: key }));
  const node = make("select", "", choices);
  return Object.assign(node, { ariaLabel: name, value, onchange: () => onchange(node.value) });
}

export const folded = (title, className, ...children) => make("details", className, make("summary", "", title), children);

// Whether a key press is meant for a field, or for the browser, and so is no shortcut.
export const isTyping = (event) =>
  event.ctrlKey || event.metaKey || event.altKey || ["INPUT", "TEXTAREA", "SELECT"].includes(event.target.tagName);
