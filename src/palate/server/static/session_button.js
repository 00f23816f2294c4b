// The control on each card, for a model of events: a button that adds the item to the session or removes it.

import { createElement } from "./dom.js";
import { getDisplayName, getShortName } from "./formatting.js";

// Returns a function that renders the control for a row.
export function createSessionButtonRenderer(store) {
  const rowByButton = new WeakMap();

  function toggleItem({ currentTarget: source }) {
    const row = rowByButton.get(source);
    if (store.hasItem(row)) store.removeItem(row, { description: `Removed ${getShortName(row)}`, source });
    else store.addItem(row, { description: `Added ${getShortName(row)}`, source });
  }

  function updateButton(button) {
    const row = rowByButton.get(button);
    const isAdded = store.hasItem(row);
    button.textContent = isAdded ? "Remove" : "Add";
    button.ariaLabel = `${button.textContent} ${getDisplayName(row)}`;
    button.classList.toggle("added", isAdded);
  }

  store.addEventListener("change", () => {
    for (const button of document.querySelectorAll(".session-button")) updateButton(button);
  });

  return function renderSessionButton(row) {
    const button = createElement("button", { type: "button", class: "button session-button", onclick: toggleItem });
    rowByButton.set(button, row);
    updateButton(button);
    return button;
  };
}
