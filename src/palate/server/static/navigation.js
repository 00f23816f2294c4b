// The page's state in the URL's query string. Each opened item is one entry in the browser's history.

// Dispatches "change" when the open item changes, or the user goes back or forward.
export const navigationEvents = new EventTarget();

const dispatchChange = () => navigationEvents.dispatchEvent(new Event("change"));
addEventListener("popstate", dispatchChange);

function buildUrl(parameters) {
  const url = new URL(location.href);
  for (const [name, value] of Object.entries(parameters)) {
    if (value) url.searchParams.set(name, value);
    else url.searchParams.delete(name);
  }
  return url;
}

export const getParameter = (name) => new URLSearchParams(location.search).get(name) ?? "";

// Adds no history entry. An empty value removes its parameter.
export function setParameters(parameters) {
  history.replaceState(history.state, "", buildUrl(parameters));
}

// The row that was passed to `openItem`. It is undefined if the URL came from a link or a bookmark.
export const getOpenRow = () => history.state?.row;

export function openItem(row) {
  // `depth` is the number of entries since the list, or 0 if the history has no entry for the list.
  const parentDepth = history.state?.depth;
  let depth = 1;
  if (getParameter("item")) depth = parentDepth ? parentDepth + 1 : 0;
  history.pushState({ row, depth }, "", buildUrl({ item: row.item }));
  dispatchChange();
}

export function closeItem() {
  const depth = history.state?.depth;
  if (depth) {
    history.go(-depth);
    return;
  }
  history.pushState(null, "", buildUrl({ item: "" }));
  dispatchChange();
}
