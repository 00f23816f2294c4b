// The table behind "Why?": the terms that sum to a predicted rating.

import { createElement, getElement } from "./dom.js";
import { formatCount, getShortName } from "./formatting.js";

const MAX_EXPLAINED_RATINGS = 6;
const LABEL_BY_ADJUSTMENT = {
  time: "The date",
  remainder: "Everything else",
  clipping: "Keeping to the scale",
};

// The ratings in `reasons`, which the item's card names, always get rows of their own.
export function renderContributions(parts, reasons, scale) {
  const selectParts = (name) => parts.filter(({ part }) => part === name);
  const formatValue = (value) => scale.formatPrediction(value, 1);
  const tableBody = getElement("why").tBodies[0];

  function appendRow(labelNodes, text, className = "") {
    const cells = [createElement("td", {}, ...labelNodes), createElement("td", {}, text)];
    tableBody.append(createElement("tr", { class: className }, ...cells));
  }

  function appendEffectRow(labelNodes, effect, isReason = false) {
    const isNegative = Number(formatValue(effect)) < 0;
    const className = `${isNegative ? "negative" : "positive"}${isReason ? " reason" : ""}`;
    appendRow(labelNodes, (isNegative ? "−" : "+") + formatValue(Math.abs(effect)), className);
  }

  tableBody.replaceChildren();
  for (const { effect } of selectParts("baseline")) appendRow(["Before your ratings count"], formatValue(effect));

  const ratingParts = selectParts("rating").sort((a, b) => Math.abs(b.effect) - Math.abs(a.effect));
  const isReason = (part) => part.effect > 0 && reasons.some(({ item }) => item === part.item);
  const { listedParts = [], omittedParts = [] } = Object.groupBy(ratingParts, (part, index) =>
    index < MAX_EXPLAINED_RATINGS || isReason(part) ? "listedParts" : "omittedParts",
  );
  for (const part of listedParts) {
    const citation = createElement("cite", {}, getShortName(part));
    appendEffectRow([`You gave ${scale.formatWithUnit(part.rating)} to `, citation], part.effect, isReason(part));
  }
  if (omittedParts.length > 0) {
    const totalEffect = omittedParts.reduce((sum, { effect }) => sum + effect, 0);
    appendEffectRow([`Your ${formatCount(omittedParts.length, "other rating")}`], totalEffect);
  }
  for (const { part, effect } of Object.keys(LABEL_BY_ADJUSTMENT).flatMap(selectParts)) {
    const roundsToZero = Number(formatValue(effect)) === 0;
    if (!roundsToZero) appendEffectRow([LABEL_BY_ADJUSTMENT[part]], effect);
  }

  const [{ effect: prediction }] = selectParts("prediction");
  appendRow(["Predicted rating"], formatValue(prediction), "total");
  getElement("why-heading").textContent = `Why we expect ${scale.formatPrediction(prediction)} from you`;
}
