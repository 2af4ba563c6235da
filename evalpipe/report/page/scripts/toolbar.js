// The controls above the rows: filters, the search and the order.

import { button, byId, data, make, select } from "evalpipe/dom";
import { number } from "evalpipe/format";

// `change` is given the parts of the view that are to change.
export function drawToolbar(view, change) {
  const without = (key) => view.filters.filter((own) => own !== key);
  const toggle = (key) => change({ filters: view.filters.includes(key) ? without(key) : [...view.filters, key] });
  const menus = new Map(data.filters.map(({ menu }) => [menu, data.filters.filter((each) => each.menu === menu)]));
  const buttons = menus.get("main").map(({ key, count }) => {
    const isOn = view.filters.includes(key);
    const own = button([key, " ", make("span", "tally", number(count))], () => toggle(key));
    return Object.assign(own, { disabled: !count && !isOn, ariaPressed: isOn });
  });
  menus.delete("main");
  const selects = [...menus].map(([menu, filters]) => {
    const options = filters.map(({ key, count }) => [key, `${key} (${number(count)})`]);
    const others = view.filters.filter((key) => menu === "Metric" || !filters.some((each) => each.key === key));
    return select(menu, [["", `${menu}…`], ...options], (key) => change({ filters: [...new Set([...others, key])] }));
  });
  byId("filters").replaceChildren(...buttons, ...selects);
  byId("active").replaceChildren(...view.filters.map((key) => {
    const own = button([make("bdi", "", key), " ✕"], () => toggle(key), "active");
    return Object.assign(own, { title: "Remove this filter" });
  }));
  if (byId("search").value.trim() !== view.search) byId("search").value = view.search;
  drawSorting(view, change);
}

function drawSorting(view, change) {
  const worst = data.runs.length > 1 ? "Most regressed" : "Worst";
  const byMetric = data.metrics.map((name) => [name, `${worst} in ${name}`]);
  const orders = [["", `${worst} first`], ["(dataset)", "The dataset's order"], ...byMetric];
  const reverse = button("Reverse", () => change({ reversed: !view.reversed }));
  reverse.ariaPressed = view.reversed;
  byId("sorting").replaceChildren(select("Order", orders, (sort) => change({ sort }), view.sort), reverse);
}
