// The form that restricts the recommendations to a watchlist: typed titles, or a site's export.

import { postJson, uploadFile } from "./api.js";
import { getElement, renderDetails } from "./dom.js";
import { describeUnmatchedRow, formatCount, getDisplayName } from "./formatting.js";
import { describeImportError } from "./import_errors.js";
import { createLoader } from "./loader.js";

// The text is kept in sessionStorage, so that it survives a reload.
const STORAGE_KEY = "palate watchlist";

// Returns a function that gives the watchlist's item ids, or undefined if there is no watchlist.
export function initializeWatchlist(context, onChange) {
  const { model, wording } = context;
  const textInput = getElement("watchlist-text");
  const showStatus = (...nodes) => getElement("watchlist-status").replaceChildren(...nodes);
  let itemIds;

  function applyMatch(match) {
    itemIds = match?.matched.map(({ item }) => item);
    getElement("watchlist-clear").hidden = !match;
    if (match) {
      const unmatchedLines = match.unmatched.map(describeUnmatchedRow);
      const summary = `Found ${formatCount(itemIds.length, wording.itemNoun)}.`;
      showStatus(summary, renderDetails(`${unmatchedLines.length} not found`, unmatchedLines));
    } else {
      showStatus();
    }
    try {
      sessionStorage.setItem(STORAGE_KEY, textInput.value);
    } catch {
      // Without storage, the watchlist lasts until a reload.
    }
    onChange();
  }

  function matchTypedLines() {
    const lines = textInput.value.split("\n").map((line) => line.trim()).filter(Boolean);
    if (lines.length === 0) return null;
    // Where ids are not shown, a number such as 1917 is a title.
    const acceptsIds = wording.showsIds || !model.titles;
    const ratings = lines.map((line) => ({ item: acceptsIds ? line : null, title: line, rating: null }));
    return postJson("match", { ratings });
  }

  const loadTypedLines = createLoader({
    load: matchTypedLines,
    render: applyMatch,
    errorContainer: getElement("errors"),
    failureMessage: `Your ${wording.watchlistNoun} could not be read.`,
  });

  async function importFile(file) {
    if (file.type === "text/plain") {
      textInput.value = await file.text();
      await loadTypedLines();
      return;
    }
    showStatus(`Reading ${file.name}…`);
    try {
      const match = await uploadFile("watchlist/import", file);
      textInput.value = match.matched.map((row) => (row.title ? getDisplayName(row) : row.item)).join("\n");
      applyMatch(match);
    } catch (error) {
      showStatus(`${file.name} was not imported. ${describeImportError(error, file, context, true)}`);
    }
  }

  getElement("watchlist-summary").textContent = `Rank a ${wording.watchlistNoun}`;
  textInput.placeholder = model.titles ? "One title on each line" : "One id on each line";
  textInput.ariaLabel = textInput.placeholder;
  getElement("watchlist-form").addEventListener("submit", (event) => {
    event.preventDefault();
    loadTypedLines();
  });
  getElement("watchlist-clear").addEventListener("click", () => {
    textInput.value = "";
    textInput.focus();
    loadTypedLines();
  });
  getElement("watchlist-upload").addEventListener("change", ({ target }) => {
    const [file] = target.files;
    target.value = "";
    if (file) importFile(file);
  });
  // A file that is dropped elsewhere on the page is imported as ratings.
  getElement("watchlist").addEventListener("drop", (event) => {
    const [file] = event.dataTransfer.files;
    if (!file) return;
    event.preventDefault();
    event.stopPropagation();
    document.body.classList.remove("drag-over");
    getElement("watchlist").open = true;
    importFile(file);
  });

  try {
    textInput.value = sessionStorage.getItem(STORAGE_KEY) ?? "";
  } catch {
    // The browser blocks storage.
  }
  if (textInput.value) {
    getElement("watchlist").open = true;
    loadTypedLines();
  }
  return () => itemIds;
}
