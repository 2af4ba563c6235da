// The labelling page: one random row at a time, with what the metrics said of it hidden.

import { agreementOf } from "evalpipe/agreement";
import { get, post } from "evalpipe/api";
import { button, byId, data, folded, isTyping, make } from "evalpipe/dom";
import { number } from "evalpipe/format";
import { labelChoices, settings, settingsForm } from "evalpipe/settings";
import { resultOf } from "evalpipe/trial";
import { fieldList } from "evalpipe/values";

const saved = [];
const keys = new Map();
let item = null;
let isBusy = false;
let latestAgreement = 0;

// One action at a time, so that a key pressed twice can't label a row that was never seen.
async function act(failure, action) {
  if (isBusy) return;
  isBusy = true;
  byId("queue").ariaBusy = true;
  try {
    await action();
  } catch (error) {
    byId("status").replaceChildren(make("b", "error", `${failure()}: ${error.message}`));
  }
  isBusy = false;
  byId("queue").ariaBusy = false;
}

const hasUnsavedNote = () => item !== null && byId("note").value !== item.note;

// Saves the note of a row that is about to be left with no label.
async function keepNote() {
  if (!hasUnsavedNote()) return;
  const { set, who, row, trial, id } = item;
  const note = byId("note").value;
  await post("/api/labels", { id: data.run, set, who, row, trial, label: "", note });
  item.note = note;
  byId("status").replaceChildren(`Saved: your note on row ${id}.`);
}

async function show(query) {
  const { set, who } = settings;
  const found = await get("/api/queue", { id: data.run, set, who, ...query });
  item = "position" in found ? { ...found, set, who } : null;
  byId("progress").textContent = `${number(found.labelled)} of ${number(found.total)} labelled`;
  byId("note").value = item?.note ?? "";
  byId("note").disabled = !item;
  const ending = found.labelled === found.total ? "Every row has a label." : "Only the rows that you skipped are left. Reload to see them.";
  byId("item").replaceChildren(...(item ? contentsOf(item) : [make("p", "", ending)]));
  scrollTo(0, 0);
  drawChoices();
  showAgreement();
}

function contentsOf({ id, fields, others, result }) {
  const columns = fields.length ? folded("Its other columns", "", fieldList(others)) : fieldList(others);
  const output = make("div", "side", make("h3", "", `Output of row ${id}`), resultOf(result));
  return [fieldList(fields), others.length > 0 && columns, output].filter(Boolean);
}

async function showAgreement() {
  const { metric, set } = settings;
  if (!metric) return;
  const request = ++latestAgreement;
  const found = await get("/api/agreement", { id: data.run, set, metric }).catch((error) => ({ notes: [error.message] }));
  if (request !== latestAgreement) return; // replies can come out of order
  byId("agreement").replaceChildren(make("div", "", agreementOf(found, metric)));
}

function label(choice) {
  let isSaved = false;
  act(() => (isSaved ? "Saved, but the next row can't be loaded" : "Not saved"), async () => {
    const { row, trial, position, id } = item;
    const body = { id: data.run, set: settings.set, who: settings.who, row, trial, position };
    byId("status").replaceChildren("Saving…");
    const made = await post("/api/labels", { ...body, label: choice, note: byId("note").value });
    isSaved = true;
    item.note = byId("note").value;
    saved.push({ set: body.set, label_id: made.id, position, note: made.note ?? "" });
    byId("status").replaceChildren(`Saved: row ${id} is ${choice}.`);
    await show({ position: position + 1 });
  });
}

const skip = () => act(() => (hasUnsavedNote() ? "The note is not saved" : "The next row can't be loaded"), async () => {
  await keepNote();
  await show({ position: item.position + 1 });
});

const undo = () => act(() => "Not undone", async () => {
  const { set, label_id, position, note } = saved.at(-1);
  await keepNote();
  await post("/api/undo", { set, label_id });
  saved.pop();
  byId("status").replaceChildren("Undone.");
  await show({ position, again: 1 });
  byId("note").value = note;
});

function drawChoices() {
  function offer(key, title, action, isOpen, className) {
    const own = Object.assign(button([make("kbd", "", key), title], action, className), { disabled: !isOpen });
    keys.set(key, own);
    return own;
  }
  keys.clear();
  byId("choices").replaceChildren(
    ...labelChoices().map((choice, place) => offer(`${place + 1}`, choice, () => label(choice), item, "choice")),
    offer("s", "Skip", skip, item),
    offer("u", "Undo", undo, saved.length));
}

const start = () => act(() => "The queue can't be loaded", async () => {
  await keepNote();
  await show({});
});

addEventListener("beforeunload", (event) => {
  if (hasUnsavedNote()) event.preventDefault();
});

document.addEventListener("keydown", (event) => {
  if (event.target === byId("note") && ["Enter", "Escape"].includes(event.key)) byId("note").blur();
  if (isTyping(event) || event.repeat) return;
  keys.get(event.key)?.click();
  if (event.key === "n") {
    event.preventDefault();
    byId("note").focus();
  }
});
byId("settings").append(settingsForm(start));
start();
