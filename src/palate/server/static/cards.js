// Renders an item as a card: its title, its metadata, its predicted rating, its reasons and a control.

import { createElement } from "./dom.js";
import { getDisplayName, getShortName } from "./formatting.js";
import { openItem } from "./navigation.js";

const MAX_GENRES = 3;

// Returns a function that renders a row. `renderControl` renders the element by which the user gives feedback.
export function createCardRenderer({ scale, wording, renderControl }) {
  function renderMetadata(row) {
    const id = wording.showsIds && row.title ? row.item : null;
    const year = getDisplayName(row).includes(row.year) ? null : row.year;
    const genres = (row.genres ?? []).slice(0, MAX_GENRES);
    const text = [id, year, ...genres].filter(Boolean).join(" · ");
    return text && createElement("p", { class: "metadata" }, text);
  }

  function renderExplanation(row) {
    const nodes = row.reasons.flatMap((reason, index) => [
      index ? "; " : "Because you rated ",
      createElement("cite", {}, getShortName(reason)),
      " ",
      createElement("span", { class: "given-rating" }, `(${scale.formatWithUnit(reason.rating)})`),
    ]);
    const attributes = { type: "button", class: "link", "aria-label": `Why ${getDisplayName(row)}?` };
    const whyButton = createElement("button", { ...attributes, onclick: () => openItem(row) }, "Why?");
    return createElement("p", { class: "explanation" }, ...nodes, nodes.length > 0 && ". ", whyButton);
  }

  function renderPrediction(row) {
    return createElement(
      "p",
      { class: "prediction", title: "Your predicted rating. About two in three fall within this margin." },
      createElement("strong", {}, scale.formatPrediction(row.prediction)),
      createElement("span", {}, `± ${scale.formatPrediction(row.sd)}`),
    );
  }

  return function renderCard(row) {
    const titleAttributes = { type: "button", class: "title", onclick: () => openItem(row) };
    const title = createElement("button", titleAttributes, getDisplayName(row));
    const explanation = row.reasons && renderExplanation(row);
    const text = createElement("div", { class: "text" }, title, renderMetadata(row), explanation);
    const prediction = row.sd !== undefined && renderPrediction(row);
    return createElement("li", { "data-item": row.item }, prediction, text, renderControl(row));
  };
}
