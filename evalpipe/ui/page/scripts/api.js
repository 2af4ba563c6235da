// Requests to the app. A failure is thrown with a message that can be shown.

const token = new URLSearchParams(location.search).get("token");

export function address(path, query = {}) {
  const params = new URLSearchParams(query);
  params.set("token", token);
  return `${path}?${params}`;
}

async function request(url, options) {
  const reply = await fetch(url, options).catch(() => {
    throw new Error("the app does not answer. If `evalpipe ui` was restarted, its address has changed: open the one that it printed.");
  });
  if (!reply.ok) throw new Error(await reply.text());
  return reply.json();
}

export const get = (path, query) => request(address(path, query));

export const post = (path, body) =>
  request(address(path), { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });
