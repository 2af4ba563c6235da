// Labels one trial where it is read.

import { get, post } from "evalpipe/api";
import { button, make } from "evalpipe/dom";
import { labelChoices, settings } from "evalpipe/settings";

addEventListener("beforeunload", (event) => {
  if (document.querySelector(".labelbar .unsaved")) event.preventDefault();
});

export function labelBar(id, side, trial) {
  const place = { id, set: settings.set, row: side.row, trial };
  const who = settings.who;
  const note = Object.assign(make("input"), { placeholder: "Note", ariaLabel: "Note", dir: "auto" });
  const status = Object.assign(make("small"), { role: "status" });
  const buttons = labelChoices().map((label) => button(label, () => inTurn(() => save(label))));
  const undo = button("Undo", () => inTurn(() => own && post("/api/undo", { set: place.set, label_id: own.id })));
  let own = null;
  let pending = Promise.resolve();

  async function refresh(told) {
    const labels = await get("/api/labels", place);
    own = labels.find((each) => each.who === who);
    for (const each of buttons) each.ariaPressed = each.textContent === own?.label;
    undo.hidden = !own;
    if (!note.classList.contains("unsaved")) note.value = own?.note ?? "";
    const others = labels.filter((each) => each !== own).map((each) => `${each.who}: ${each.label || each.note}`);
    status.replaceChildren([told, ...others].join(" · "));
  }

  const fail = (opening) => (error) => status.replaceChildren(make("b", "error", `${opening}: ${error.message}`));

  // With an empty label the note is saved alone, and any earlier label stays.
  async function save(label) {
    const typed = note.value;
    await post("/api/labels", { ...place, who, label, note: typed });
    if (note.value === typed) note.classList.remove("unsaved");
  }

  // One request at a time, since a click on a label also ends the typing of a note.
  function inTurn(request) {
    pending = pending.then(async () => {
      status.replaceChildren("Saving…");
      try {
        await request();
      } catch (error) {
        fail("Not saved")(error);
        return;
      }
      await refresh(`Saved in "${place.set}"`).catch(fail("Saved, but not read back"));
    });
  }

  note.oninput = () => note.classList.add("unsaved");
  note.onchange = () => inTurn(() => save(""));
  undo.hidden = true;
  pending = refresh(`Labels go to the set "${place.set}"`).catch(fail("The labels can't be read"));
  return make("div", "labelbar", make("div", "tools", make("span", "soft", "Your label"), buttons, note, undo), status);
}
