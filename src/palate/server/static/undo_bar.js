// Confirms each edit of the ratings, and offers to undo it.

import { getElement } from "./dom.js";

const DISPLAY_MILLISECONDS = 10_000;
const BOTTOM_MARGIN_PIXELS = 100;

export function initializeUndoBar(ratingStore) {
  const bar = getElement("undo-bar");
  const dialog = getElement("item");
  let timer;

  function scheduleHiding() {
    clearTimeout(timer);
    timer = setTimeout(() => {
      if (bar.matches(":hover, :focus-within")) scheduleHiding();
      else bar.hidden = true;
    }, DISPLAY_MILLISECONDS);
  }

  ratingStore.addEventListener("change", ({ detail: { description, source } }) => {
    bar.hidden = !description;
    if (!description) return;
    // The bar must not cover the control that was just used, which may be clicked again.
    const sourceBottom = source?.getBoundingClientRect().bottom ?? 0;
    bar.classList.toggle("top", sourceBottom > innerHeight - BOTTOM_MARGIN_PIXELS);
    getElement("undo-message").textContent = description;
    scheduleHiding();
  });
  // Everything outside a modal dialog is inert.
  const observer = new MutationObserver(() => (dialog.open ? dialog : document.body).append(bar));
  observer.observe(dialog, { attributeFilter: ["open"] });
  getElement("undo").addEventListener("click", () => {
    getElement(dialog.open ? "item-title" : "list-heading").focus({ preventScroll: true });
    ratingStore.undoEdit();
  });
  addEventListener("keydown", (event) => {
    const isUndoShortcut = event.key === "z" && (event.ctrlKey || event.metaKey) && !event.shiftKey;
    if (isUndoShortcut && !event.target.matches("input:not([type='file'])")) ratingStore.undoEdit();
  });
}
