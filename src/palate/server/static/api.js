// The API client. URLs are relative, so the page also works under a proxy's path prefix.

// A JSON reviver. Item ids become strings, since JavaScript would round a large integer.
function reviveItemId(key, value, context) {
  if (key !== "item" || typeof value !== "number") return value;
  return context?.source ?? String(value);
}

async function fetchJson(path, options) {
  const url = new URL(path, location.origin + location.pathname);
  const response = await fetch(url, options).catch(() => {
    throw new Error("The server does not respond. Is it still running?");
  });
  if (response.status === 401) throw new Error("The server needs its token. Reload the page to sign in.");
  if (!response.headers.get("content-type")?.includes("json")) {
    throw new Error(`The server responded with status ${response.status}.`);
  }
  const body = JSON.parse(await response.text(), reviveItemId);
  if (response.ok) return body;
  const message = body.detail?.replace(`${body.field}: `, "") ?? `The server responded with status ${response.status}.`;
  throw Object.assign(new Error(message), { status: response.status });
}

export function getJson(path, query = {}) {
  return fetchJson(`${path}?${new URLSearchParams(query)}`);
}

export function postJson(path, body) {
  const headers = { "content-type": "application/json" };
  return fetchJson(path, { method: "POST", headers, body: JSON.stringify(body) });
}

export function uploadExport(file) {
  const headers = { "content-type": "application/octet-stream" };
  return fetchJson("import", { method: "POST", headers, body: file });
}

// Resolves to those of `rows` that the model knows, with their titles.
export async function matchRows(rows) {
  const { matched } = await postJson("match", { ratings: rows });
  return matched;
}
