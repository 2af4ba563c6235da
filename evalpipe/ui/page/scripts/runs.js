// The list of runs: shows earlier ones, and opens the comparison of those that are ticked.

import { address } from "evalpipe/api";
import { byId } from "evalpipe/dom";

const form = byId("runs");
const ticked = () => [...form.querySelectorAll("input:checked")];

function offerComparison() {
  const compare = form.querySelector("#compare button");
  if (compare) compare.disabled = ticked().length < 2;
}

form.onchange = offerComparison;
window.onpageshow = offerComparison;
form.onsubmit = (event) => {
  event.preventDefault();
  const oldestFirst = ticked().sort((a, b) => a.dataset.created.localeCompare(b.dataset.created));
  location.assign(address("/runs", oldestFirst.map((box) => ["id", box.value])));
};
for (const more of form.querySelectorAll(".earlier")) {
  more.onclick = () => {
    for (const line of more.parentNode.querySelectorAll(".listed")) line.hidden = false;
    more.remove();
  };
}
