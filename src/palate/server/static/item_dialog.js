// The dialog for the item that the URL names: the contributions to its prediction, and similar items.

import { getJson, matchRows, postJson } from "./api.js";
import { captureCardFocus, replaceCards } from "./card_list.js";
import { renderContributions } from "./contributions.js";
import { getElement } from "./dom.js";
import { getDisplayName } from "./formatting.js";
import { createLoader } from "./loader.js";
import { closeItem, getOpenRow, getParameter, navigationEvents } from "./navigation.js";

const SIMILAR_ITEM_COUNT = 8;

async function fetchRow(item) {
  if (!item) return null;
  const [row] = await matchRows([{ item, rating: null }]);
  return row ?? { item, isUnknown: true };
}

async function fetchSimilarItems({ item }) {
  try {
    const { items } = await getJson("similar", { item, n: SIMILAR_ITEM_COUNT, details: true });
    return items;
  } catch (error) {
    if (error.status === 422) return []; // The model has nothing by which to compare this item.
    throw error;
  }
}

export function initializeItemDialog({ scale, ratingStore, renderCard, renderControl }) {
  const dialog = getElement("item");
  const errorContainer = getElement("item-errors");
  const pageTitle = document.title;
  let currentRow;
  let restoreFocus;

  const loadExplanation = createLoader({
    load: ({ item }) => postJson("explain", { item, ratings: ratingStore.requestRows }),
    render: ({ parts }) => renderContributions(parts, currentRow.reasons ?? [], scale),
    errorContainer,
    failureMessage: "The explanation could not be loaded.",
  });
  const loadSimilarItems = createLoader({
    load: fetchSimilarItems,
    render: (items) => {
      getElement("similar-note").textContent = items.length ? "" : "No similar items are known.";
      replaceCards(getElement("similar"), items.map(renderCard));
    },
    errorContainer,
    failureMessage: "Similar items could not be loaded.",
  });

  function showRow(row) {
    if (!row) {
      document.title = pageTitle;
      dialog.close();
      return;
    }
    currentRow = row;
    document.title = `${getDisplayName(row)} · ${pageTitle}`;
    getElement("item-title").textContent = getDisplayName(row);
    getElement("item-stars").replaceChildren(row.isUnknown ? "This item is not in the catalogue." : renderControl(row));
    for (const id of ["item-errors", "why-heading", "similar-note", "similar"]) getElement(id).replaceChildren();
    getElement("why").tBodies[0].replaceChildren();
    if (!dialog.open) {
      restoreFocus = captureCardFocus();
      dialog.showModal();
    }
    getElement("item-title").focus();
    if (row.isUnknown) return;
    refreshExplanation();
    loadSimilarItems(row);
  }

  function refreshExplanation() {
    if (dialog.open && ratingStore.isRestored && !currentRow.isUnknown) loadExplanation(currentRow);
  }

  const showItemInUrl = createLoader({
    load: () => getOpenRow() ?? fetchRow(getParameter("item")),
    render: showRow,
    errorContainer: getElement("errors"),
    failureMessage: "The linked item could not be loaded.",
  });

  navigationEvents.addEventListener("change", () => showItemInUrl());
  ratingStore.addEventListener("change", refreshExplanation);
  dialog.addEventListener("close", () => {
    if (dialog.open) return; // The event is asynchronous, and Forward has reopened the dialog.
    restoreFocus?.(); // The browser cannot, if a new rating has replaced the card that opened the dialog.
    if (getParameter("item")) closeItem();
  });
  dialog.addEventListener("click", (event) => {
    const { left, right, top, bottom } = dialog.getBoundingClientRect();
    const isOutside = event.x < left || event.x > right || event.y < top || event.y > bottom;
    if (event.target === dialog && isOutside) dialog.close();
  });
  showItemInUrl();
}
