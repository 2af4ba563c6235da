// What the reader is looking at. It lives in the URL, so that a reload or Back keeps it.

export function currentView() {
  const params = new URLSearchParams(location.hash.slice(1));
  return {
    filters: params.getAll("filter").filter(Boolean),
    search: params.get("search") ?? "",
    sort: params.get("sort") ?? "",
    reversed: params.has("reversed"),
    open: params.getAll("open").map(Number).filter(Number.isInteger),
  };
}

export function toParams({ filters, search, sort, reversed, open = [] }) {
  const params = new URLSearchParams(filters.map((key) => ["filter", key]));
  if (search) params.set("search", search);
  if (sort) params.set("sort", sort);
  if (reversed) params.set("reversed", "1");
  for (const index of open) params.append("open", index);
  return params;
}

// With `replaces`, as for each letter typed, Back skips the view that is left.
export function remember(changes, replaces = false) {
  const address = `#${toParams({ ...currentView(), ...changes })}`;
  if (replaces) history.replaceState(null, "", address);
  else history.pushState(null, "", address);
}
