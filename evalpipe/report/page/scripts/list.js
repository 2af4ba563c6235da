// The list of rows. It is the same whether its source is the page itself or the app.

import { byId, data, isTyping, make } from "evalpipe/dom";
import { number, plural } from "evalpipe/format";
import { detailOf, lineOf } from "evalpipe/row";
import { drawToolbar } from "evalpipe/toolbar";
import { currentView, remember } from "evalpipe/view";

const PAGE = 50;

// A source has a `size`, and gives a `page` of a view's rows or one `row` by its index.
export function showRows(source, extra) {
  const isWhole = source.size === data.total;
  let shown = 0;
  let latest = 0;
  let loading = null;

  function itemOf(row, isOpen) {
    const line = Object.assign(lineOf(row), { tabIndex: 0, role: "button", ariaExpanded: isOpen });
    const item = make("article", "", line, isOpen && detailOf(row, extra));
    line.onclick = () => {
      const opens = line.ariaExpanded !== "true";
      const others = currentView().open.filter((index) => index !== row.index);
      remember({ open: opens ? [...others, row.index] : others });
      line.ariaExpanded = opens;
      if (opens) item.append(detailOf(row, extra));
      else item.lastChild.remove();
    };
    line.onkeydown = (event) => {
      if (event.key === "ArrowDown") item.nextSibling?.firstChild.focus();
      else if (event.key === "ArrowUp") item.previousSibling?.firstChild.focus();
      else if (event.key === "Enter" || event.key === " ") line.click();
      else return;
      event.preventDefault();
    };
    return item;
  }

  // Whatever the file leaves out, the count says so.
  function countText(view, count) {
    if (isWhole) return count === data.total ? plural(count, "row") : `${number(count)} of ${plural(data.total, "row")}`;
    if (!view.filters.length && !view.search) return `${plural(data.total, "row")}, of which ${number(count)} are here`;
    const total = view.filters.length === 1 && !view.search && new Map(data.counts).get(view.filters[0]);
    if (total) return `${plural(total, "row")}, of which ${number(count)} are here`;
    return `${number(count)} of the ${number(source.size)} rows that are here`;
  }

  async function draw(offset = 0) {
    const view = currentView();
    const request = ++latest;
    drawToolbar(view, change);
    byId("list").ariaBusy = true;
    try {
      // One request at a time, so that typing in a large run does not start a search for each key.
      await Promise.allSettled([loading]);
      if (request !== latest) return;
      loading = source.page(view, offset, PAGE);
      const { count, rows } = await loading;
      const further = offset ? [] : view.open.filter((index) => !rows.some((row) => row.index === index));
      const pinned = await Promise.all(further.map((index) => source.row(index)));
      if (request !== latest) return;
      if (!offset) byId("list").replaceChildren();
      byId("list").append(...pinned.filter(Boolean).map((row) => itemOf(row, true)));
      byId("list").append(...rows.map((row) => itemOf(row, !offset && view.open.includes(row.index))));
      shown = offset + rows.length;
      byId("count").textContent = countText(view, count);
      byId("more").hidden = count <= shown;
    } catch (error) {
      byId("count").replaceChildren(make("span", "error", `The rows could not be loaded: ${error.message}`));
    }
    byId("list").ariaBusy = false;
  }

  function change(changes, replaces) {
    remember({ ...changes, open: [] }, replaces);
    draw();
  }

  async function drawAndScroll() {
    await draw();
    if (location.hash) byId("rows").scrollIntoView();
  }

  if (!isWhole) {
    byId("extent").textContent =
      `This file holds ${number(source.size)} of the ${number(data.total)} rows: the worst, and a sample of the others. ` +
      "The counts are of all rows. To read every row, run: evalpipe ui";
  }
  byId("search").oninput = (event) => change({ search: event.target.value.trim() }, Boolean(currentView().search));
  byId("more").onclick = () => draw(shown);
  window.onpopstate = drawAndScroll;
  document.addEventListener("keydown", (event) => {
    if (event.key !== "/" || isTyping(event)) return;
    event.preventDefault();
    byId("search").focus();
  });
  drawAndScroll();
}
