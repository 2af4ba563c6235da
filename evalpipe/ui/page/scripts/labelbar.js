// Labels one trial where it is read.

import { get, post } from "evalpipe/api";
import { button, make } from "evalpipe/dom";
import { labelChoices, settings } from "evalpipe/settings";

export function labelBar(id, side, trial) {
  const place = { id, set: settings.set, row: side.row, trial };
  const note = Object.assign(make("input"), { placeholder: "Note", ariaLabel: "Note", dir: "auto" });
  const status = Object.assign(make("small"), { role: "status" });
  const buttons = labelChoices().map((label) =>
    button(label, () => save("/api/labels", { ...place, who: settings.who, label, note: note.value })));
  const undo = button("Undo", () => save("/api/undo", { set: place.set, label_id: own.id }));
  let own = null;

  async function refresh(told) {
    const labels = await get("/api/labels", place);
    own = labels.find((each) => each.who === settings.who);
    for (const each of buttons) each.ariaPressed = each.textContent === own?.label;
    undo.hidden = !own;
    note.value = own?.note ?? "";
    const others = labels.filter((each) => each !== own).map((each) => `${each.who}: ${each.label}`);
    status.replaceChildren([told, ...others].join(" · "));
  }

  const fail = (opening) => (error) => status.replaceChildren(make("b", "error", `${opening}: ${error.message}`));

  function save(path, body) {
    status.replaceChildren("Saving…");
    post(path, body).then(() => refresh(`Saved in "${place.set}"`).catch(fail("Saved, but not read back")), fail("Not saved"));
  }

  undo.hidden = true;
  refresh(`Labels go to the set "${place.set}"`).catch(fail("The labels can't be read"));
  return make("div", "labelbar", make("div", "tools", make("span", "soft", "Your label"), buttons, note, undo), status);
}
